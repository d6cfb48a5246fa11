"""Turns scored rows into metrics with confidence intervals.

`statistics` sums the rows by cluster, `intervals` resamples those sums, and `metrics` makes the rows of metrics.csv.
"""
