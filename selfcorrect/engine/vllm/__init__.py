"""vLLM as an engine. It runs in a process of its own, and is given tokens, never text.

It uses the built-in engine as its reference: for the trial when a model loads, and for rechecks in float32.
"""
