"""Turns scored answers into statements.

`estimates` gives each metric its value and confidence interval. From those, `verdicts` says how an effect changes with
size or training step, and `conclusions` says what each model does. `criteria` is what they need to know of a task.
"""
