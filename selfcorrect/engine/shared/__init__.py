"""The code that the built-in engine and vLLM share. Both run a checkpoint on tokens that `models.chat` renders."""
