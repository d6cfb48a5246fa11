"""Reads the tokens that a model's configuration files list as the end of a turn."""

import json
from collections.abc import Iterable
from pathlib import Path

from selfcorrect.common.errors import ModelError, describe
from selfcorrect.models.contents import GENERATION_CONFIG


def _listed_in(path: Path) -> set[int]:
    try:
        listed = json.loads(path.read_bytes()).get("eos_token_id")
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"its {path.name} does not load ({describe(error)}). Copy or save it again") from error
    tokens = [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]
    if not all(type(each) is int for each in tokens):
        raise ModelError(f"its {path.name} has {listed!r:.60} as eos_token_id. Give the numbers of the tokens")
    return set(tokens)


def listed_end_tokens(folders: Iterable[Path], vocabulary: int | None) -> set[int]:
    """Return the end tokens that any of these folders lists, without those that the model cannot write."""
    paths = (folder / name for folder in folders for name in ("config.json", GENERATION_CONFIG))
    listed = {token for path in paths for token in _listed_in(path)}
    return {token for token in listed if token >= 0 and (vocabulary is None or token < vocabulary)}
