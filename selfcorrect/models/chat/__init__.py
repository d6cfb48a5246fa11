"""Turns a conversation into a model's tokens, with its tokenizer and chat template."""
