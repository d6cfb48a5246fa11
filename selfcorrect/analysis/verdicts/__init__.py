"""Judges how a metric changes with size or training step.

`curves` collects the points, `fit` fits them, `verdict` judges the fit, and `caveats` gives reasons to doubt it.
`sweep_verdicts` runs them over a whole sweep, and `next_probe` says what to measure where a verdict is unresolved.

A *line* is the models that a curve runs along, such as one family's sizes. A *curve* is one metric's values on a line,
and its *ladder* is those values as the arrays that are fitted. A *decade* is a factor of ten in size or step.
"""
