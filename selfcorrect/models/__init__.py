"""Finds a model's files, size and fingerprint from its name, without loading any weights."""
