"""Reads a model's training step and family from its name and its trainer's state."""

import json
import re
from decimal import Decimal
from pathlib import Path

_STEP = re.compile(
    r"""(?<![a-z])(?P<setting>(?:max|num|warmup|save|eval|accum)[_-])?
    (?P<word>global[_-]?steps?|step|checkpoint|ckpt|chkpt|iter(?:ation)?)[_=-]?
    (?P<number>\d{1,3}(?:,\d{3}|_0\d\d)(?:[,_]\d{3})*(?!\d) | \d+(?:\.\d+)?)(?P<unit>[km](?![a-z]))?
    (?P<rest>(?=\.?\d|(?:[btx]|bn|e\d)(?![a-z])))?  # The number goes on, as in 7B, 1X or 1e3.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_YEAR, _MONTH, _DAY = r"20[1-3]\d", r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
_DATE = re.compile(rf"{_YEAR}(?:[._-]{_MONTH}|{_MONTH}{_DAY})(?!\d)|\d\d[._-]\d\d[._-]{_YEAR}(?!\d)")
# Larger numbers are timestamps.
_MOST_STEPS = 10**9 - 1
# Names such as step-3 and Step2 can be a model's version, or one of a run's first steps.
_VERSION = re.compile(r"step-?[1-9](?!\d|[km](?![a-z])|[,_]\d{3}|\.\d+[km])", re.IGNORECASE)
# The names that trainers give to the subfolders of a checkpoint.
_PART = re.compile(
    r"actor|policy|huggingface|tfmr|(?:(?:hf|merged|unwrapped|lora|adapter|model|weights|export|format)[_-]?)+",
    re.IGNORECASE,
)
_UNNUMBERED = re.compile(r"(?<![a-z])(?:checkpoint|ckpt|final|last|latest|best|epoch)(?![a-z])", re.IGNORECASE)
# A release date and a size, as in OLMo-2-1124-7B, and all that follows them.
_SIZE_ONWARDS = re.compile(r"(?:-\d{4})?[-_][\dx.]*\d[mb](?![a-z]).*", re.IGNORECASE)


def _step_of(match: re.Match[str]) -> int | None:
    word, unit, number = match["word"].lower(), (match["unit"] or "").lower(), match["number"]
    step = Decimal(re.sub("[,_]", "", number)) * {"": 1, "k": 10**3, "m": 10**6}[unit]
    is_something_else = (
        match["setting"]
        or match["rest"] is not None
        or _DATE.match(match.string, match.start("number"))
        or ("." in number.removesuffix(".0") and not unit)
        or (unit == "m" and "step" not in word)  # A size, as in checkpoint-135M.
        or (word.startswith("iter") and len(number) < 3 and not unit)  # A round, as in SPPO-Iter3.
    )
    return None if is_something_else or step > _MOST_STEPS or step % 1 else int(step)


def _last_step_match(part: str) -> re.Match[str] | None:
    matches = [match for match in _STEP.finditer(part) if _step_of(match) is not None]
    return matches[-1] if matches else None


def _step_in_part(part: str) -> int | None:
    match = _last_step_match(part)
    return _step_of(match) if match else None


def around_step(part: str) -> str:
    """Return a name with its step, and any token count after it, replaced by #.

    A run's checkpoints all give the same.
    """
    match = _last_step_match(part)
    if match is None:
        return part
    return (
        part[: match.start("number")]
        + "#"
        + re.sub(r"[\d.]+(?=[bt](?![a-z]))", "#", part[match.end() :], flags=re.IGNORECASE)
    )


def beside_step(part: str) -> tuple[str, str]:
    """Return the parts of a checkpoint's name before and after its step."""
    match = _last_step_match(part)
    return (part[: match.start()], part[match.end() :]) if match else ("", "")


def checkpoint_of(path: Path) -> Path:
    """Return the checkpoint's own folder, given that folder or a subfolder such as `actor/huggingface`."""
    return next((each for each in (path, *path.parents) if not _PART.fullmatch(each.name)), path)


def is_part(folder_name: str) -> bool:
    """Return whether this names a subfolder of a checkpoint, such as `actor`."""
    return bool(_PART.fullmatch(folder_name))


def is_checkpoint(folder_name: str) -> bool:
    return _step_in_part(folder_name) is not None or bool(_UNNUMBERED.search(folder_name))


def _is_among_steps(folder: Path) -> bool:
    others = (each.name for each in folder.parent.glob("[sS]tep*") if each != folder)
    return folder.is_dir() and around_step(folder.name) in map(around_step, others)


def step_in(name: str) -> int | None:
    """Return the step in a model's revision, or else in its name. The folders above a checkpoint are ignored."""
    repo, at, revision = name.rpartition("@")
    if at and "/" not in revision and (step := _step_in_part(revision)) is not None:
        return step
    own = checkpoint_of(Path(repo if at and "/" not in revision else name))
    version = _VERSION.match(own.name)
    return _step_in_part(own.name[version.end() :] if version and not _is_among_steps(own) else own.name)


def step_of_folder(folder: Path) -> int | None:
    """Return the step in a resolved folder's name, or else in its `trainer_state.json`."""
    if (step := step_in(str(folder))) is not None:
        return step
    try:
        state = json.loads((folder / "trainer_state.json").read_bytes())
        step, best = state["global_step"], state.get("best_model_checkpoint")
    except (OSError, ValueError, KeyError, TypeError):  # A model that is on no curve for lack of a step gets a note.
        return None
    # At the end of a run, a trainer may have reloaded its best checkpoint without recording that.
    is_certain = not best or step_in(str(best)) == step
    return step if type(step) is int and 0 <= step <= _MOST_STEPS and is_certain else None


def family_in(repo: str) -> str:
    """Return a repository's name up to its size, such as OLMo-2 for allenai/OLMo-2-1124-7B."""
    return _SIZE_ONWARDS.sub("", repo.rpartition("/")[2])
