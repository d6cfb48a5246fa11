"""Packs a sweep into one zip file that another machine can import."""
