"""Judges how a metric changes with size or training step.

`curves` collects the points, `fit` fits them, `verdict` judges the fit, and `caveats` gives reasons to doubt it.
`sweep_verdicts` runs them over a whole sweep, and `next_probe` says what to measure where a verdict is unresolved.
"""
