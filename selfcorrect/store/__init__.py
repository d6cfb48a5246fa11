"""Stores what a run keeps under --out: the answers, each sweep's tables, and MLflow's runs."""
