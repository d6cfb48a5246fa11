"""The published works behind the studies, and what in a sweep calls for citing each."""

import tomllib
from functools import cache
from pathlib import Path

from pydantic import BaseModel


class PublishedWork(BaseModel, extra="forbid"):
    authors: list[str]
    title: str
    year: int
    arxiv: str = ""
    where: str = ""
    # The beginnings of tasks' kinds, of data files' names and of models' names; and recipes' classes.
    tasks: list[str] = []
    files: list[str] = []
    models: list[str] = []
    recipes: list[str] = []


@cache
def works() -> dict[str, PublishedWork]:
    """By their keys in BibTeX."""
    return {
        key: PublishedWork(**each)
        for key, each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items()
    }
