"""The building blocks of tasks: the `Task` class, conditions, prompt files, data files and sampling.

Nothing here imports torch, Ray or MLflow.
"""
