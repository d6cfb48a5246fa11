"""Finds models that are compared with one another although their chat templates differ.

A model's frame is the text that its chat template puts around a question, including any default system prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from selfcorrect.analysis.estimates.metrics import FRAME_DIFFERS
from selfcorrect.analysis.verdicts.curves import runs_of
from selfcorrect.common.formatting import listed
from selfcorrect.store.manifest import ModelRecord

_CONTEXT, _LONGEST, _MOST_NAMES = 16, 160, 4


def _framed(models: Sequence[ModelRecord]) -> list[ModelRecord]:
    """Return the models that have a frame and lie on a curve. The seeds of a training arm lie on none."""
    return [model for model in models if model.chat_frame and not model.arm]


def _usual(run: Sequence[ModelRecord], models: Sequence[ModelRecord]) -> ModelRecord:
    """Return the run's last step that has its commonest frame.

    Probes are not counted, since adding one must not change the flags of models that are not measured again.
    """
    voters = [model for model in run if not model.probe] or [min(run, key=models.index)]
    counts = Counter(model.chat_frame for model in voters)
    return max(reversed(voters), key=lambda model: counts[model.chat_frame])


def _odd_steps(models: Sequence[ModelRecord]) -> Iterator[tuple[list[ModelRecord], ModelRecord]]:
    """Yield each group of steps whose frame differs from the rest of their run, with a step that has the usual."""
    for run in runs_of(_framed(models)).values():
        if stepped := [model for model in run if model.step is not None]:
            usual = _usual(stepped, models)
            for frame in dict.fromkeys(model.chat_frame for model in stepped):
                if frame != usual.chat_frame:
                    yield [model for model in stepped if model.chat_frame == frame], usual


def framed_differently(models: Sequence[ModelRecord]) -> set[str]:
    """Return the names of the models whose frame differs from the rest of their training run."""
    return {model.name for odd, _ in _odd_steps(models) for model in odd}


def _shared_length(first: str, second: str) -> int:
    shortest = min(len(first), len(second))
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)


def _difference(first: ModelRecord, second: ModelRecord) -> str:
    """Return a phrase that quotes where the two models' frames differ."""
    frames = [first.chat_frame or "", second.chat_frame or ""]
    start = _shared_length(*frames)
    end = _shared_length(*(frame[start:][::-1] for frame in frames))
    parts = [frame[max(0, start - _CONTEXT) : len(frame) - max(0, end - _CONTEXT)] for frame in frames]
    one, other = (f"{part[:_LONGEST]!r}..." if len(part) > _LONGEST else repr(part) for part in parts)
    return f"{first.name} has {one} where {second.name} has {other}"


def notes(models: Sequence[ModelRecord]) -> Iterator[str]:
    for odd, usual in _odd_steps(models):
        names = listed([model.name for model in odd])
        yield (
            f"The chat template changes within a run, at {names}: {_difference(odd[0], usual)}. A change "
            f"between those steps may be due to the template, so their rows are flagged {FRAME_DIFFERS}. To fix "
            f"it, copy each to a folder, give it the chat template of {usual.name}, and measure that folder instead."
        )
    families: defaultdict[str | None, dict[str | None, ModelRecord]] = defaultdict(dict)
    for (family, _), run in runs_of(_framed(models)).items():
        usual = _usual(run, models)
        families[family].setdefault(usual.chat_frame, usual)
    for family, by_frame in families.items():
        first, *others = by_frame.values()
        if others:
            differences = "; ".join(_difference(other, first) for other in others[:_MOST_NAMES])
            yield f"The sizes of {family} differ in their chat templates, and not in size alone: {differences}."
