"""Compares two training arms, models or sweeps."""
