"""Has models generate the text that planning, or a recipe, found missing from the store."""

from collections.abc import Mapping, Sequence

from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Answer, Request
from selfcorrect.driver.computing.answers import AnswerCollector
from selfcorrect.driver.planning.generated_text import GeneratedText
from selfcorrect.driver.planning.request_plan import Cell
from selfcorrect.engine.resolve import ResolvedModel


class _AllOrNothing:
    """A listener that stops the run at any problem, since a study cannot be built on part of its text."""

    def begin(self) -> None:
        pass

    publish = raise_errors = begin

    def evaluate(
        self, model: ResolvedModel, dtype: str, cells: Sequence[Cell], problems: Mapping[str | None, str]
    ) -> None:
        for problem in problems.values():
            raise InputError(f"{model.name} cannot write what this study needs of it: {problem}.")


def generate_missing(generated: GeneratedText, collector: AnswerCollector) -> None:
    """Generate the missing text through the usual engine and store. A dry run only announces it."""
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
    """Return each model's answers in order, generating any that are missing. A dry run gets placeholders."""
    while (answers := generated.look_up(models, requests, purpose)) is None:
        generate_missing(generated, collector)
        if collector.context.dry_run:
            return [
                [Answer("", request.options, [0] * len(request.options), "") for request in requests] for _ in models
            ]
    return answers
