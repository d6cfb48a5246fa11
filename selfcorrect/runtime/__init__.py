"""Runs requests on Ray: placement, scheduling and recovery from faults. It knows nothing of tasks."""
