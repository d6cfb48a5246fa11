"""The engines that answer requests.

`contract` says what every engine must do, and `resolve` gives each model that a sweep names its engine. Each of
`builtin`, `vllm`, `served` and `scripted` is one engine, whose `source.py` meets the contract. `shared` holds what the
first two have in common, and `check` compares them with a plain forward pass.

To add an engine for a new kind of model, write its `Source`, give users a class to name it by in `models/spec.py`, and
connect the two in `resolve`.
"""
