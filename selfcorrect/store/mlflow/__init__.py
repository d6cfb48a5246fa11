"""Mirrors stored sweeps into MLflow. The sweep's folder stays the source of every number."""
