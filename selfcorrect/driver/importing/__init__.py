"""Turns the logs of other harnesses, or a table of answers, into a stored sweep. No model is run."""
