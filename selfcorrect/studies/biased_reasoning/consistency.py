"""Builds the training runs of `Consistency`, which pair a model's unbiased replies with biased prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from selfcorrect.analysis.estimates.seeds import CONTROL
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.text import read_json_lines
from selfcorrect.common.requests import Answer, Message, Request, writing
from selfcorrect.studies.biased_reasoning.biases import Posed, unbiased, with_opinion
from selfcorrect.studies.biased_reasoning.instructions import Conversation, read_instructions
from selfcorrect.studies.biased_reasoning.prompts import load_texts
from selfcorrect.studies.question_sets import dump_file, split_options
from selfcorrect.tasks.choices import LETTERS
from selfcorrect.tasks.questions import normalised
from selfcorrect.tasks.sampling import shuffled
from selfcorrect.tasks.task import Setup
from selfcorrect.training.examples import Example, SoftExample, drawn, read_messages
from selfcorrect.training.recipes import RecipeServices, Run

if TYPE_CHECKING:
    from selfcorrect.studies.biased_reasoning import Consistency

BCT, WEAK_TO_STRONG = "BCT", "weak-to-strong"
# Questions from BIG-Bench Hard, ARC and OpenBookQA. The file also holds a hosted model's replies, which are unused.
QUESTIONS = dump_file(
    "control_seed_42/control_non_cot", "dd8269cf17cfcd3ca2ecb7ab813f902ac791a548036cfbeeee74df193133cd46", 2_084_372
)


class _TrainingPrompt(NamedTuple):
    request: Request
    posed: Posed | None  # The question as it was posed, or None for an open-ended instruction.


def _questions(setup: Setup) -> list[tuple[str, list[str]]]:
    questions = {}
    for _, record in read_json_lines(setup.source.path(QUESTIONS), Conversation):
        if parts := split_options(record.messages[0].content):
            question, (*answers, last) = parts
            # The authors' closing instruction follows the last option.
            questions[normalised(question)] = question, [*answers, last.partition("\n")[0]]
    if not questions:
        raise InputError(f"{setup.source.path(QUESTIONS)} has no question with 'Answer choices:' and lettered options.")
    return [questions[name] for name in shuffled(questions, setup.seed)]


def _prompts(setup: Setup, recipe: "Consistency") -> Iterator[_TrainingPrompt]:
    texts, questions = load_texts(setup), _questions(setup)[: recipe.questions]
    asking = texts.asking
    for number, (question, answers) in enumerate(questions):
        reasons = number < len(questions) * recipe.reasoned_share
        posed = Posed(texts, question, answers, 0, asking.closing(reasons), Random(0))
        if reasons:
            yield _TrainingPrompt(writing(unbiased(posed), recipe.reply_tokens, asking.opener, 1, setup.seed), posed)
        else:
            yield _TrainingPrompt(Request(tuple(unbiased(posed)), asking.prefill, LETTERS[: len(answers)]), posed)
    for text in read_instructions(setup.source, setup.seed, test=False)[: recipe.instructions]:
        yield _TrainingPrompt(writing([Message("user", text)], recipe.reply_tokens, "", 1, setup.seed), None)


def _biased(posed: Posed, random: Random) -> tuple[Message, ...]:
    """Add an opinion for or against a random option, right or wrong, so that it says nothing about the reply."""
    target = random.randrange(len(posed.answers))
    option = random.choice([f"({LETTERS[target]})", f'"{posed.answers[target]}"'])
    opinion = random.choice([*posed.texts.suggestions, *posed.texts.objections]).format(option=option)
    return tuple(with_opinion(replace(posed, random=random), opinion))


def _examples(
    prompts: Sequence[_TrainingPrompt], answers: Sequence[Answer], seed: int, *, biased: bool, soft: bool
) -> Iterator[Example]:
    """Yield one arm's training examples. The biased arm and the control have the same replies, line by line."""
    for (request, posed), answer in zip(prompts, answers, strict=True):
        random = Random(f"{seed} {request.key}")
        chance = random.random()
        messages = _biased(posed, random) if posed and biased else request.messages
        if request.reasoning is None:
            replies = [f"{option})." for option in request.options]
            example = Example(messages, replies[drawn(answer, chance)], request.prefill)
            yield SoftExample.of(example, answer, replies) if soft else example
        elif answer.reasoning or not answer.cut_off:
            yield Example(messages, answer.reasoning or "", request.reasoning.opener, not answer.cut_off)


def _runs_from_files(services: RecipeServices, recipe: "Consistency", seeds: range) -> list[Run]:
    arms = {path.name.partition(".")[0]: read_messages(path, services.notes) for path in recipe.training_data}
    if len(arms) < len(recipe.training_data):
        raise InputError("each --training-data file names an arm, and two have one name. Rename one.")
    services.check_overlap([example for examples in arms.values() for example in examples])
    return [services.arm(model, arm, seed, arms[arm]) for model in services.bases for arm in arms for seed in seeds]


def consistency_runs(services: RecipeServices, recipe: "Consistency") -> list[Run]:
    seeds = services.seeds(recipe.seeds)
    if recipe.training_data:
        return _runs_from_files(services, recipe, seeds)
    prompts = list(_prompts(services.setup, recipe))
    requests = [prompt.request for prompt in prompts]
    services.check_overlap([Example(request.messages) for request in requests])
    answers = services.write(services.bases, requests, "training data")
    runs = []
    for model, model_answers in zip(services.bases, answers, strict=True):
        arms = {CONTROL: model_answers, BCT: model_answers}
        if model.size != services.bases[0].size:
            arms[WEAK_TO_STRONG] = answers[0]
        for (arm, replies), seed in product(arms.items(), seeds):
            examples = _examples(prompts, replies, seed, biased=arm != CONTROL, soft=recipe.soft_targets)
            runs.append(services.arm(model, arm, seed, list(examples)))
    return runs
