"""Turns the logs of other harnesses, or a table of answers, into a stored sweep. No model is run.

`importer` is the entry. `reading` turns files into records and writes nothing, and `storing` writes those as a sweep.
"""
