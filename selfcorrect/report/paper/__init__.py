"""Writes what a paper needs of a sweep: LaTeX tables, a methods paragraph and references."""
