"""The HTML report: its template, style, script and data."""
