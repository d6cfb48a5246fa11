"""Turns a sweep's options and preset into the typed configuration that the driver runs."""
