"""Has models write the material that planning, or a recipe, found lacking."""

from collections.abc import Mapping, Sequence

from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Answer, Request
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.planning.generated_text import GeneratedText
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.engine.resolve import ResolvedModel


class _AllOrNothing:
    """A study cannot be built on part of its material."""

    def begin(self) -> None:
        pass

    publish = raise_errors = begin

    def evaluate(
        self, model: ResolvedModel, dtype: str, cells: Sequence[Cell], problems: Mapping[str | None, str]
    ) -> None:
        for problem in problems.values():
            raise InputError(f"{model.name} cannot write what this study needs of it: {problem}.")


def generate_missing(generated: GeneratedText, collector: AnswerCollector) -> None:
    """It goes through the same engine and store as any other request. A dry run only says what it is."""
    while generated.missing:
        missing = generated.missing.pop(0)
        collector.context.say(missing.announcement)
        if not collector.context.dry_run:
            collector.compute(missing.rounds, missing.models, _AllOrNothing())


def generate_now(
    generated: GeneratedText,
    collector: AnswerCollector,
    models: Sequence[ResolvedModel],
    requests: Sequence[Request],
    purpose: str,
) -> list[list[Answer]]:
    """Each model's answers, in order. A dry run gets empty stand-ins, unless all are stored."""
    while (answers := generated.look_up(models, requests, purpose)) is None:
        generate_missing(generated, collector)
        if collector.context.dry_run:
            return [[Answer("", each.options, [0] * len(each.options), "") for each in requests] for _ in models]
    return answers
