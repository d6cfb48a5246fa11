"""Concludes what one model does on one task under one condition.

`evidence` gathers the numbers, `rules` picks the conclusion, and `sentences` puts it into words.
"""
