"""Resolves and checks a sweep, and works out which answers the store lacks. It runs no model."""
