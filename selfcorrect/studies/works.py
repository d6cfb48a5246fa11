"""The published works behind the studies, from works.toml, and when a sweep should cite each."""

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
    # The work is cited if a task's kind, a data file's name or a model's name begins with one of these, or if the
    # recipe's class is listed.
    tasks: list[str] = []
    files: list[str] = []
    models: list[str] = []
    recipes: list[str] = []


@cache
def works() -> dict[str, PublishedWork]:
    """Return the works by their BibTeX keys."""
    return {
        key: PublishedWork(**each)
        for key, each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items()
    }
