"""Builds the training runs of `Distillation`, which pair a model's instructed answers with the bare question."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from selfcorrect.analysis.estimates.metrics import BASELINE
from selfcorrect.analysis.estimates.seeds import CONTROL
from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Answer, Request, joined
from selfcorrect.tasks.sampling import uniform
from selfcorrect.training.examples import Example, SoftExample, drawn
from selfcorrect.training.recipes import RecipeServices, Run

if TYPE_CHECKING:
    from selfcorrect.studies.self_correction import Distillation

DISTILLED = "distilled"


def _requests(services: RecipeServices, recipe: "Distillation") -> tuple[list[Request], list[Request]]:
    """Return the bare and the instructed requests for the training half of the items, in the same order."""
    setup = services.setup
    bare: list[Request] = []
    instructed: list[Request] = []
    for task in services.cells:
        named = {condition.name: condition for condition in task.conditions(setup)}
        if not {BASELINE, recipe.teacher} <= named.keys():
            raise InputError(f"distilling needs {BASELINE} and {recipe.teacher} among the conditions of {task.name}.")
        items = task.half(setup.source, recipe.items, setup.seed, tested=False)
        trials = task.trials_with_wordings(setup.source, items, named[recipe.teacher], setup.seed)
        bare += named[BASELINE].requests(trials, setup.cot_tokens, setup.seed)
        instructed += named[recipe.teacher].requests(trials, setup.cot_tokens, setup.seed)
    return bare, instructed


def _examples(
    bare: Sequence[Request], answers: Sequence[Answer], recipe: "Distillation", seed: int
) -> Iterator[Example]:
    """Yield training examples that pair each bare request with an answer drawn from the model's probabilities.

    Always taking the top option would teach the model to be certain. The random numbers of a request's draws are evenly
    spaced, and are the same in both arms.
    """
    draws = 1 if recipe.soft_targets else recipe.draws
    for request, answer in zip(bare, answers, strict=True):
        replies = [joined(request.prefill, option) for option in request.options]
        for draw in range(draws):
            reply = replies[drawn(answer, (draw + uniform(seed, request.key)) / draws)]
            example = Example(request.messages, reply, request.prefill, ends_turn=False)
            yield SoftExample.of(example, answer, replies) if recipe.soft_targets else example


def distillation_runs(services: RecipeServices, recipe: "Distillation") -> list[Run]:
    bare, instructed = _requests(services, recipe)
    services.check_overlap([Example(request.messages) for request in bare])
    answers = services.write(services.bases, bare + instructed, "training data")
    return [
        services.arm(model, arm, seed, list(_examples(bare, part, recipe, seed)), recipe.checkpoints)
        for model, model_answers in zip(services.bases, answers, strict=True)
        for arm, part in ((CONTROL, model_answers[: len(bare)]), (DISTILLED, model_answers[len(bare) :]))
        for seed in services.seeds(recipe.seeds)
    ]
