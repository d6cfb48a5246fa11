"""The engine for a `ServedModel`, which answers by calling an OpenAI-compatible server."""
