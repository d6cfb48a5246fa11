"""Shared utilities: errors, files, number formats, options, requests, and the readers of files and replies."""
