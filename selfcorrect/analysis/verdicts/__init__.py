"""How a metric changes with size or training step: `curves`, then `fit`, `verdict` and `caveats`.

`sweep_verdicts` runs them over a whole sweep, and `next_probe` says what to measure where a verdict is unresolved.
"""
