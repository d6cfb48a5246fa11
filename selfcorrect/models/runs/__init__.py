"""Finds the checkpoints of a user's own training runs, and the arm, seed and step of each."""
