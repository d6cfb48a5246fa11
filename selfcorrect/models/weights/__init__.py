"""Reads a checkpoint's configuration, weights and adapter, whole or as one shard."""
