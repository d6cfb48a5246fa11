"""Turns stored answers into tables, the report and MLflow runs."""
