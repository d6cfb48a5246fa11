"""The engines that answer requests: the built-in one, vLLM, servers and scripts. `contract` says what each must do."""
