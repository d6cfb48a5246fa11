"""The vLLM engine. vLLM runs in a process of its own, and is given tokens, never text.

The built-in engine is its reference, both for the check when a model loads and for rechecks in float32.
"""
