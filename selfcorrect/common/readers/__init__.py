"""Reads what people and models write: files, tables, numbers and replies."""
