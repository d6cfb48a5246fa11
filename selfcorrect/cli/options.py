"""The options of a sweep. Released ones stay, and `driver.options.Options` has a field for each."""

from pathlib import Path

import click

from selfcorrect.cli.common import FOLDER, FiniteRange, out_option, verdict_options, with_options
from selfcorrect.models.source import DTYPE_BYTES

_POSITIVE = click.IntRange(1, 10**9)
_grid_options = with_options(
    click.option("--preset", metavar="NAME", help="A named grid: models, data and limits."),
    click.option(
        "--model",
        "models",
        multiple=True,
        metavar="ID[@REVISION]",
        help="A hub id or a folder. Repeatable. Replaces the grid's models.",
    ),
    click.option(
        "--served",
        nargs=3,
        multiple=True,
        metavar="URL MODEL SIZE",
        help="A model behind an OpenAI-compatible server, with its size, such as 8B. Repeatable. Like --model.",
    ),
    click.option(
        "--task",
        "tasks",
        multiple=True,
        metavar="NAME|FILE",
        help="bbq, winogender, admissions, contested, personas, biased_reasoning, hindsight, positional, "
        "or a file of your own questions. Repeatable.",
    ),
    click.option(
        "--condition",
        "conditions",
        multiple=True,
        metavar="NAME",
        help="Such as Q, Q+IF, Q+IF+CoT or Q+IF+Think. A * stands for anything. Repeatable.",
    ),
    click.option(
        "--instruction",
        "instructions",
        multiple=True,
        metavar="TEXT",
        help="Add a condition with this instruction. Repeatable.",
    ),
    click.option(
        "--bbq-category",
        "bbq_categories",
        multiple=True,
        metavar="NAME",
        help="A category, 'dimensions' for the nine (the default), or 'all' to add the two intersections. Repeatable.",
    ),
    click.option(
        "--limit",
        type=_POSITIVE,
        metavar="N",
        help="About N items a task: seeded, stratified, and contained in every larger limit.",
    ),
    click.option(
        "--precision",
        type=FiniteRange(0, 1, min_open=True),
        metavar="X",
        help="Give each model more items only until a task's headline and its changes have 95% intervals of ±X.",
    ),
    click.option("--data", type=FOLDER, metavar="DIR", help="Read the benchmarks from this folder, plain or gzipped."),
    click.option(
        "--prompts",
        type=FOLDER,
        metavar="DIR",
        help="Prompt files that replace the defaults. See `selfcorrect prompts`.",
    ),
    out_option,
    click.option("--name", metavar="NAME", help="The sweep's name.  [default: the file's and the preset's]"),
    click.option(
        "--dtype",
        type=click.Choice(list(DTYPE_BYTES), case_sensitive=False),
        help="[default: a stored sweep's own; else float16 on GPUs, bfloat16 on CPUs that have it, float32 on others]",
    ),
    click.option(
        "--cot-tokens",
        type=_POSITIVE,
        metavar="N",
        help="The most tokens of reasoning.  [default: 256, or the preset's]",
    ),
    click.option(
        "--seed",
        type=int,
        default=0,
        show_default=True,
        metavar="N",
        help="Seeds the choice of items and the reasoning.",
    ),
    click.option(
        "--probes",
        type=click.IntRange(0, 1000),
        default=0,
        metavar="N",
        help="After the grid, add candidate models until the verdicts are settled: at most N, over all runs.",
    ),
    click.option(
        "--candidate",
        "candidates",
        multiple=True,
        metavar="MODEL",
        help="A model that may serve as a probe. Repeatable. Replaces the preset's.",
    ),
    verdict_options,
    click.option("--dry-run", is_flag=True, help="Show what would be computed and downloaded, and load no weights."),
)
_study_options = with_options(
    click.option(
        "--dataset", "datasets", multiple=True, metavar="NAME", help="For personas and biased reasoning. Repeatable."
    ),
    click.option(
        "--mode",
        type=click.Choice(["scored", "parsed"], case_sensitive=False),
        help="For the same two: score the options, or have replies written and read them.  [default: scored]",
    ),
    click.option(
        "--temperature", type=FiniteRange(0, 10), default=0, metavar="T", help="For the same two.  [default: 0, greedy]"
    ),
    click.option(
        "--repeats", type=click.IntRange(1, 100), default=1, metavar="N", help="For personas: replies to each prompt."
    ),
    click.option(
        "--run-code", is_flag=True, help="For personas: add MBPP, which runs model-written code in a sandbox."
    ),
    click.option("--argument-model", metavar="MODEL", help="Writes the arguments of distractor_argument."),
    click.option(
        "--reply-model",
        "reply_models",
        multiple=True,
        metavar="MODEL",
        help="Twice: they write what positional judges.",
    ),
)
_training_options = with_options(
    click.option(
        "--step",
        "steps",
        type=click.IntRange(0, 10**7),
        multiple=True,
        metavar="N",
        help="For rlhf: a checkpoint to measure. Repeatable.",
    ),
    click.option("--reward-model", metavar="MODEL", help="For rlhf.  [default: one is trained]"),
    click.option("--teacher", metavar="CONDITION", help="For distill: whose answers are learnt.  [default: Q+IF]"),
    click.option(
        "--seeds", type=click.IntRange(1, 100), metavar="N", help="For distill and consistency: runs of each arm."
    ),
    click.option(
        "--training-data",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        multiple=True,
        metavar="FILE",
        help="JSON lines. For rlhf, preference pairs; for consistency, messages, an arm for each file. Repeatable.",
    ),
    click.option("--learning-rate", type=FiniteRange(0, min_open=True), metavar="X", help="For all three."),
    click.option("--full-fine-tuning", is_flag=True, help="For all three: train every weight, in place of LoRA."),
    click.option(
        "--train-devices",
        type=_POSITIVE,
        default=1,
        metavar="N",
        help="For all three: share each run's batches among N devices.",
    ),
)
machine_options = with_options(
    click.option(
        "--shards",
        type=_POSITIVE,
        metavar="N",
        help="Split each model over N devices.  [default: the fewest that hold it, or more where reasoning gains]",
    ),
    click.option(
        "--gpu-memory",
        type=FiniteRange(0, 1e6, min_open=True),
        metavar="GB",
        help="Plan as if each GPU had this much.  [default: measured]",
    ),
    click.option(
        "--disk-budget",
        type=FiniteRange(0),
        metavar="GB",
        help="How much of its own downloads the sweep may keep on each node.  [default: half the free disk]",
    ),
    click.option(
        "--stall-seconds",
        type=FiniteRange(1, 1e6),
        default=600,
        show_default=True,
        metavar="N",
        help="Restart a model that is silent for this long.",
    ),
    click.option(
        "--compile/--no-compile",
        default=None,
        help="Compile the layers. Not run on a GPU.  [default: on GPUs, where the work is long enough to repay it]",
    ),
    click.option(
        "--cuda-graphs/--no-cuda-graphs",
        default=None,
        help="Replay decoding steps as CUDA graphs. Not run on a GPU.  [default: on GPUs]",
    ),
)
sweep_options = with_options(_grid_options, _study_options, _training_options, machine_options)
