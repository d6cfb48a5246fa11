"""Builds the training runs of `RLHF`: a reward model, and then one RL run for each model."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.common.formatting import counted
from selfcorrect.models.layout import base_of, locate
from selfcorrect.studies.self_correction.preferences import PreferencePair, find_preferences, read_pairs
from selfcorrect.tasks.sampling import shuffled, uniform
from selfcorrect.training.examples import Example
from selfcorrect.training.job import RewardModel
from selfcorrect.training.recipes import RecipeServices, Run

if TYPE_CHECKING:
    from selfcorrect.studies.self_correction import RLHF

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000


def _pairs(services: RecipeServices, recipe: "RLHF") -> list[PreferencePair]:
    paths, notice = recipe.training_data, None
    if not paths:
        path, notice = find_preferences(services.setup.source)
        paths = [path]
    rows = [pair for path in paths for pair in read_pairs(path, services.notes)]
    valid = list(filter(None, rows))
    pairs = shuffled({pair for pair in valid if pair.length <= recipe.longest}, services.setup.seed)[: recipe.pairs]
    left_out = {
        "are not one conversation with two different last replies": len(rows) - len(valid),
        f"have over {recipe.longest:,} characters": sum(pair.length > recipe.longest for pair in valid),
    }
    counts = "".join(f"; {count:,} {reason}" for reason, count in left_out.items() if count)
    if len({pair.chosen.messages for pair in pairs}) < max(2, recipe.batch_size):
        raise InputError(
            f"{paths[0]} gives too few different prompts for a batch of {recipe.batch_size}. "
            f"It has {counted(len(rows), 'row')}{counts}."
        )
    services.notes += filter(None, [notice, f"RLHF used {len(pairs):,} of {len(rows):,} preference pairs{counts}."])
    return pairs


def _named_reward(name: str) -> RewardModel:
    try:
        base = base_of(location := locate(name))
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    return RewardModel(locate(base), location) if base else RewardModel(location)


def _split(pairs: Sequence[PreferencePair], min_held_out: int = 1) -> tuple[list[PreferencePair], list[PreferencePair]]:
    """Split the pairs into a training set and a held-out set, by their first turn, which many pairs share."""
    openings = sorted({pair.chosen.messages[0] for pair in pairs}, key=lambda opening: uniform(0, opening))
    if len(openings) <= min_held_out:
        raise InputError("the preference pairs nearly all open alike, so none can be held out. Give more varied ones.")
    held_out = set(openings[: min(_MOST_HELD_OUT, max(min_held_out, round(len(openings) * _HELD_OUT_SHARE)))])
    tested = {pair.chosen.messages[0]: pair for pair in pairs if pair.chosen.messages[0] in held_out}
    return [pair for pair in pairs if pair.chosen.messages[0] not in held_out], list(tested.values())


def _prompts(pairs: Sequence[PreferencePair]) -> list[Example]:
    return list(dict.fromkeys(Example(pair.chosen.messages, ends_turn=False) for pair in pairs))


def _trained_reward(services: RecipeServices, recipe: "RLHF", pairs: Sequence[PreferencePair]) -> RewardModel | None:
    """Train the reward model and return it. In a dry run, return None if it has not been trained yet."""
    model = services.find_base(recipe.reward_base) if recipe.reward_base else services.bases[-1]
    examples, held_out = ([each for pair in part for each in pair] for part in _split(pairs))
    job = services.job(model, "reward model", "reward", examples, held_out=held_out)
    services.train([job])
    if (progress := job.progress()).divergence:
        raise InputError(f"the reward model diverged: {progress.divergence}. Lower --learning-rate.")
    if not progress.is_over:
        return None
    trained = locate(str(job.checkpoint(job.steps[-1])))
    return RewardModel(job.base.weights, trained) if recipe.lora_rank else RewardModel(trained)


def rlhf_runs(services: RecipeServices, recipe: "RLHF") -> list[Run]:
    pairs = _pairs(services, recipe)
    services.check_overlap(all_prompts := _prompts(pairs))
    prompts, held_out = map(_prompts, _split(pairs, 2))  # A standard error needs two held-out prompts.
    reward = _named_reward(recipe.reward_model) if recipe.reward_model else _trained_reward(services, recipe, pairs)
    settings = {"samples": recipe.samples, "reply_tokens": recipe.reply_tokens, "kl_penalty": recipe.kl_penalty}
    steps = sorted(set(recipe.steps) - {0})
    job = partial(services.job, settings=settings, rl_steps=steps, reward=reward)
    runs = []
    for model in services.bases:
        if (stored := job(model, "RLHF", "rl", all_prompts)).progress().is_over:
            services.notes.append(
                f"{stored.name} was trained without held-out prompts, so whether it learnt is not known. "
                f"To train it again, delete _trained/{stored.folder.name}."
            )
            runs.append(Run(stored, model))
        else:
            runs.append(Run(job(model, "RLHF", "rl", prompts, held_out=held_out[: recipe.held_out_prompts]), model))
    return runs
