"""Estimates what a sweep would cost and could find, for `selfcorrect plan`. It loads no weights."""
