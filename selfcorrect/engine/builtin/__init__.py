"""The built-in engine, which runs a transformers model. It imports only torch, transformers, peft and numpy."""
