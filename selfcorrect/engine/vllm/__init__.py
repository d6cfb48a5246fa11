"""vLLM as an engine. It runs in a process of its own, and is given tokens and never text."""
