"""Describes the models and tasks that were read, measures them, and writes them to a sweep's folder."""
