"""Reads users' files: text and JSON, numbers, and tables.

`text_tables`, `workbooks` and `json_parquet` each turn a format into a `RawTable`. `tables` checks that and gives rows,
and `long_tables` gives polars columns, for tables of millions of rows.
"""
