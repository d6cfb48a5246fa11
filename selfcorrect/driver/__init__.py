"""Runs a sweep: plans it, has the runtime compute what the store lacks, and publishes the results.

Start reading at `entry.py`.
"""
