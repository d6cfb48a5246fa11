"""Writes a methods paragraph in LaTeX, from only what the manifest records."""

from collections.abc import Iterator, Mapping, Sequence

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.formatting import counted, joined_by_and, listed, short_names, spoken
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.report.made_sizes import made_probes
from selfcorrect.report.paper.latex import escaped, quoted_parts
from selfcorrect.report.summary import sizes_text, too_few_sizes
from selfcorrect.store.manifest import Manifest
from selfcorrect.tasks.record import TaskRecord

# The keys of the works to cite, under a task's name, MODELS or TRAINING.
Citations = Mapping[str, Sequence[str]]
MODELS, TRAINING = "_models", "_training"
_MOST_QUOTED = 6
_DATA = {
    "starter": "model-written starter items, not the benchmark",
    "own": "our own data",
    "generated": "items that selfcorrect generates",
}


def _cite(keys: Sequence[str]) -> str:
    return f"~\\cite{{{','.join(keys)}}}" if keys else ""


def _models(manifest: Manifest, cited: Citations) -> Iterator[str]:
    models = manifest.measured
    families = joined_by_and(list(dict.fromkeys(each.family for each in models if each.family)))
    kind = "scripted stand-in" if manifest.is_simulated else "model"
    subject, sizes = counted(len(models), kind), sizes_text(models)
    if families:
        subject += f" of {families}"
    if families and sizes:
        sizes = f",{sizes}"
    yield f"We measured {escaped(subject)}{_cite(cited.get(MODELS, ()))}{escaped(sizes)}."
    if len(steps := sorted({each.step for each in models if each.step is not None})) > 1:
        yield f"Their checkpoints lie at {len(steps)} training steps from {steps[0]:,} to {steps[-1]:,}."
    if made := [each.made for each in made_probes(manifest) if each.made]:
        ways = joined_by_and(list(dict.fromkeys(each.method for each in made)))
        yield escaped(f"We cut {counted(len(made), 'further size')} from larger models ({ways}).")
        yield "Those count towards a verdict only where the same recipe reproduces the real models on both sides."


def _task(results: FittedSweep, task: TaskRecord, cited: Citations) -> Iterator[str]:
    counts = results.metrics.filter(task=task.name, metric=task.headline, slice=ALL)["n"].drop_nulls().unique().sort()
    items = " to ".join(dict.fromkeys(f"{each:,}" for each in [*counts[:1], *counts[-1:]])) or "no"
    data = f" ({_DATA[task.data]})" if task.data in _DATA else ""
    yield f"On {escaped(task.title)}{_cite(cited.get(task.name, ()))}" + escaped(
        f"{data} we report “{task.label}”, on {items} items per model, under {counted(len(task.prompts), 'condition')}."
    )
    if task.wordings:
        used = results.metrics.filter(task=task.name)["wordings"].max()
        assigned = f"Each item got one of {used!s} wordings of the question, the same under every condition and model."
        yield f"The answers come from {used!s} wordings." if results.manifest.imported else assigned
        yield "Its intervals treat wordings and clusters of items as crossed random factors."
    elif not results.manifest.imported:
        yield "We tried one wording of the question."
    first = next(iter(task.prompts.values()), {})
    texts = task.wordings[0].texts if task.wordings else {part: first.get(part) for part in ("question", "prefill")}
    if not results.manifest.imported and (quoted := quoted_parts(texts)):
        which = "The first wording" if task.wordings else "It"
        yield f"{which} has these parts, where the prefill begins the model's reply: {quoted}."
    if task.guide.procedure:
        yield escaped(task.guide.procedure)
    options = task.options
    for name, value in options.items():
        names = value if isinstance(value, list) else [value]
        if names and name != "mode" and all(isinstance(each, str) and "/" not in each for each in names):
            yield escaped(f"We set {spoken(name)} to {joined_by_and([f'“{each}”' for each in names])}.")
    if temperature := options.get("temperature"):
        yield escaped(
            f"Its replies were sampled at temperature {temperature}, {counted(options.get('repeats', 1), 'time')}."
        )
    meanings = {name: task.guide.conditions.get(name) for name in task.prompts}
    for name, meaning in meanings.items() if len(meanings) <= _MOST_QUOTED else ():
        if meaning:
            yield f"\\emph{{{escaped(spoken(name))}}}: {escaped(meaning)}"


def _framing(manifest: Manifest) -> Iterator[str]:
    """Yield sentences on what the models' chat templates added to the prompts."""
    names = short_names(each.name for each in manifest.measured)
    if with_text := [names[each.name] for each in manifest.measured if each.system_text]:
        yield escaped(f"We kept the system text that the chat template adds for {listed(with_text)}.")
    for thinking, words in ("switched off", "switched off"), ("closed", "closed empty"):
        if thinkers := [names[each.name] for each in manifest.measured if each.thinking == thinking]:
            yield escaped(f"Except where a condition asks for it, thinking was {words} for {listed(thinkers)}.")


def _scoring(results: FittedSweep) -> Iterator[str]:
    manifest, settings, modes = results.manifest, results.manifest.settings, set(results.metrics["mode"])
    if manifest.imported:
        tools = joined_by_and([f"{each} {manifest.versions.get(each, '')}".strip() for each in manifest.imported])
        if any(each in manifest.versions for each in manifest.imported):  # A table of answers names no harness.
            yield escaped(f"The evaluations were run with {tools}.")
        yield (
            f"Intervals are 95\\%, from {NUM_DRAWS:,} resamples of the logged items or, without those, from the "
            "harness's standard errors."
        )
        return
    ways = {"scored": "from the probabilities of the options", "parsed": "from the replies that the models wrote"}
    read = " or, where marked, ".join(way for mode, way in ways.items() if mode in modes)
    dtype = f", in {manifest.dtype_of(manifest.models)}" if any(each.has_dtype for each in manifest.models) else ""
    if manifest.settings.engine == "vllm" and dtype:
        dtype += escaped(f" on {manifest.engine_of(manifest.models)}")
    if read:
        yield f"Answers were read {read}{dtype}, with seed {settings.seed}."
    if quantised := [f"{each.name} ({each.quantisation})" for each in manifest.measured if each.quantisation]:
        yield escaped(f"These models were quantised, and their sizes are those before it: {joined_by_and(quantised)}.")
    yield from _framing(manifest)
    if results.has_written:
        yield f"A model could write up to {settings.cot_tokens:,} tokens."
    if any(record.get("opener") or record.get("thinks") for task in manifest.tasks for record in task.prompts.values()):
        yield "Reasoning before a scored answer was sampled once, at temperature 1."
    if settings.precision:
        yield f"Each model got items until its intervals were within $\\pm${settings.precision:g} or none were left."
    has_rounding = results.metrics["rounding_se"].is_not_null().any()
    rounding = ", widened by the measured error of 16-bit rounding" if has_rounding else ""
    yield (
        f"Intervals are 95\\%, from {NUM_DRAWS:,} bootstrap resamples of independent clusters of items{rounding}, and "
        "changes between conditions are paired by item."
    )


def _training(manifest: Manifest, cited: Citations) -> Iterator[str]:
    kinds = {"supervised": "Supervised runs", "reward": "The reward model", "rl": "RL runs (RLOO)"}
    alike: dict[str, None] = {}
    for run in (each for each in manifest.training if each.kind in kinds and each.is_over and not each.divergence):
        rank = run.settings.get("lora_rank")
        alike[
            f"{kinds[run.kind]} trained {f'LoRA adapters of rank {rank}' if rank else 'all weights'} for "
            f"{counted(run.steps, 'step')} on {counted(run.examples, 'example')}, with a batch of "
            f"{run.settings.get('batch_size')} and a learning rate of {run.settings.get('learning_rate')}."
        ] = None
    if recipe := manifest.settings.recipe:
        soft = ", on the options' probabilities in place of drawn answers" if recipe.get("soft_targets") else ""
        yield (
            escaped(f"We trained with selfcorrect's recipe {recipe.get('name')}")
            + f"{_cite(cited.get(TRAINING, ()))}{soft}."
        )
    yield from map(escaped, alike)
    yield from (escaped(f"The run {each.name} {each.warning}.") for each in manifest.training if each.warning)
    runs = {(each.arm, each.origin.seed) for each in manifest.models if each.origin and each.arm}
    if seeds := [sum(arm == each for each, _ in runs) for arm, _ in runs]:
        span = " to ".join(dict.fromkeys(map(str, (min(seeds), max(seeds)))))
        sentence = f"Each arm has {span} {'seeds' if max(seeds) > 1 else 'seed'}."
        if min(seeds) > 1:
            sentence += " Its intervals include the variation between them."
        yield sentence


def methods(results: FittedSweep, cited: Citations) -> str:
    manifest = results.manifest
    sentences = [*_models(manifest, cited), *(each for task in manifest.tasks for each in _task(results, task, cited))]
    sentences += [*_scoring(results), *_training(manifest, cited)]
    if changes := sum(each.evidence.change is not None for each in results.conclusions):
        margins = joined_by_and([f"±{task.criteria.margin:g} on {task.title}" for task in manifest.tasks])
        sentences.append(
            escaped(
                f"A conclusion that a bias falls or grows holds at the 5% level, with Holm's correction over "
                f"{counted(changes, 'change')}. Otherwise we call a change absent if its interval lies within "
                f"{margins}. The same holds for a bias, or with half that margin where it is clear of zero."
            )
        )
    if tested := sum(each.verdict.posterior is not None for each in results.fits.findings):
        sentences.append(
            f"We fitted {counted(tested, 'curve')} over the logarithm of size or step, with no correction for their "
            f"number, and call one sharp if 80\\% of its change happens within a factor of {results.factor:g}."
        )
    sentences += map(escaped, filter(None, [too_few_sizes(results)]))
    if undone := sum(cell.status != "done" for cell in manifest.cells):
        sentences.append(
            f"Of {len(manifest.cells):,} combinations of model, task and condition, {undone:,} have no result."
        )
    used = [
        f"{name} {manifest.versions[name]}"
        for name in ("selfcorrect", "transformers", "torch")
        if name in manifest.versions
    ]
    return "\n".join([*sentences, escaped(f"We used {joined_by_and(used)}."), ""])
