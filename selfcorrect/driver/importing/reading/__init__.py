"""Reads logs and tables of answers into the records of `records`. `formats` lists the log formats."""
