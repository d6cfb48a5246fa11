"""What the built-in engine and vLLM share: both run a checkpoint's files, on tokens that this package renders."""
