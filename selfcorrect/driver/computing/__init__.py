"""Runs the planned work on the cluster: answering requests, generating text and training."""
