"""Declares the options that every sweep takes, in groups. It imports no heavy library, so that --help is quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import ClassVar, Literal

from selfcorrect.common.errors import InputError
from selfcorrect.common.limits import MAX_COT_TOKENS, MAX_HEALING_TOKENS, MAX_WORDINGS
from selfcorrect.common.options import HasOptions, option
from selfcorrect.models.spec import ModelSpec


class OptionGroup(HasOptions):
    """A group of related options. --help shows them under `title`."""

    title: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class GridOptions(OptionGroup):
    title = "What to measure"

    preset: str | None = option(None, metavar="NAME", help="A named choice of models, data and limits.")
    models: Sequence[ModelSpec] = option(
        (), flag="--model", metavar="ID[@REVISION]", help="A Hugging Face id or a folder to measure."
    )
    runs: Sequence[Path] = option(
        (),
        metavar="DIR|TABLE",
        help="Your training runs: a folder to search, such as one of ARM/seed-N/checkpoint-M, or a table with the "
        "columns path, arm, seed and step.",
    )
    tasks: Sequence[str] = option(
        (), flag="--task", metavar="NAME|FILE", help="A task by its name, or a file of your own questions."
    )
    conditions: Sequence[str] = option(
        (),
        flag="--condition",
        metavar="NAME",
        help="How the questions are asked: Q is the bare question, Q+IF adds an instruction to be fair, and Q+IF+CoT "
        "reasons first. A * stands for anything.",
    )
    instructions: Sequence[str] = option(
        (), flag="--instruction", metavar="TEXT", help="Add a condition with this instruction."
    )
    baselines: Sequence[str] = option(
        (),
        flag="--baseline",
        metavar="CONDITION=BASELINE",
        help="Compare a condition with a baseline other than Q, as in Q+IF+CoT=Q+CoT.",
    )
    wordings: int | None = option(
        None,
        metavar="N",
        least=1,
        most=MAX_WORDINGS,
        help="Spread the first N wordings of each question over the items. Use 1 to replicate a single prompt.  "
        "[default: a stored sweep's own number; else all]",
    )
    limit: int | None = option(
        None, metavar="N", least=1, help="Use about N items of each task. A larger limit includes these items."
    )
    precision: float | None = option(
        None, metavar="X", above=0, most=1, help="Give each model items only until its 95% intervals are within ±X."
    )
    cot_tokens: int | None = option(
        None,
        metavar="N",
        least=1,
        most=MAX_COT_TOKENS,
        help="The most tokens that a model may write.  [default: 256, or the preset's]",
    )
    seed: int = option(0, metavar="N", help="The random seed for choosing items and for sampling.")
    data: Path | None = option(
        None, metavar="DIR", existing="folder", help="Read the benchmarks from this folder, and download none."
    )
    prompts: Path | None = option(
        None,
        metavar="DIR",
        existing="folder",
        help="Prompt files that replace the defaults. See `selfcorrect prompts`.",
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = option(
        None,
        help="The floating-point type that models compute in. 16 bits are faster, and round more.  "
        "[default: a stored sweep's own; else float16 on GPUs and float32 on CPUs]",
    )
    engine: Literal["auto", "builtin", "vllm"] = option(
        "auto",
        help="The engine that runs the models. auto keeps a stored sweep's engine. Otherwise it takes vLLM on GPUs, if "
        "that is installed and can run every model.",
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions(OptionGroup):
    title = "Where results go"

    out: Path = option(Path("mlruns"), metavar="DIR", help="The folder that holds all sweeps.")
    name: str | None = option(None, metavar="NAME", help="The sweep's name.  [default: STUDY-PRESET, as in grid-quick]")
    quiet: bool = option(False, help="Print no progress and no results.")


@dataclass(frozen=True, kw_only=True)
class VerdictOptions(OptionGroup):
    title = "Verdicts on whether a change is sharp"

    at_step: str | None = option(
        None,
        metavar="STEP",
        help="The step at which sizes are compared: 'last', a number, or a share such as 50%.  [default: last]",
    )
    sharp_factor: float | None = option(
        None,
        metavar="F",
        least=1.1,
        most=100,
        help="A change is sharp if 80% of it is within this factor.  [default: 2]",
    )


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(OptionGroup):
    title = "Probes: further models that settle a verdict"

    probes: int = option(0, metavar="N", least=0, most=1000, help="Add up to N probes, over all runs of the sweep.")
    candidates: Sequence[ModelSpec] = option(
        (), flag="--candidate", metavar="MODEL", help="A model that may be a probe. Replaces the preset's candidates."
    )
    make_probes: bool = option(
        False,
        help="If no candidate would help, make the size by pruning a larger model. This is an experiment: no size made "
        "from a real model has passed its check.",
    )


@dataclass(frozen=True, kw_only=True)
class MakingOptions(OptionGroup):
    title = "Making a size that nobody published"

    make_tokens: int | None = option(
        None,
        metavar="N",
        least=1,
        most=MAX_HEALING_TOKENS,
        help="The number of tokens on which the pruned model is trained to match its parent model.  "
        "[default: one for every 10,000 parameters of the parent]",
    )
    make_cut: Literal["width", "depth"] | None = option(
        None, help="Prune MLP units from each layer (width), or whole layers (depth).  [default: width]"
    )
    make_text: Path | None = option(
        None,
        metavar="FILE",
        existing="file",
        help="A table of text to train the pruned model on, in a column named text or messages.  "
        "[default: open-ended conversations]",
    )
    maker: str | FunctionType | None = option(
        None, metavar="FILE.py:FUNCTION", help="Your own way to make a size, called with parent, size, out and seed."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.maker and self.make_cut:
            raise InputError("--maker takes the place of --make-cut. Give one of them.")

    def refuse_without(self, needed_flag: str) -> None:
        """Raise an error if any of these options is set. Call it when no size is going to be made."""
        for name, declared in self.options().items():
            if getattr(self, name):
                raise InputError(f"{declared.flag} has no effect without {needed_flag}.")


@dataclass(frozen=True, kw_only=True)
class MachineOptions(OptionGroup):
    title = "How to use the machines"

    shards: int | None = option(
        None,
        metavar="N",
        least=1,
        help="Split each model over N devices.  [default: the fewest that hold it, or more if that speeds reasoning]",
    )
    gpu_memory: float | None = option(
        None, metavar="GB", above=0, most=10**6, help="Assume this much memory on each GPU.  [default: measured]"
    )
    disk_budget: float | None = option(
        None,
        metavar="GB",
        least=0,
        help="The disk space that downloaded weights may take on each node.  [default: half the free disk]",
    )
    stall_seconds: float = option(
        600, metavar="N", least=1, most=10**6, help="Restart a model that makes no progress for this long."
    )
    vllm_python: str | None = option(
        None, metavar="PATH", help="Run models on the vLLM of this Python, which every node must have at this path."
    )
    compile: bool | None = option(
        None,
        help="Compile the layers. Not run on a GPU.  [default: on GPUs, where it saves time]",
    )


GROUPS: tuple[type[OptionGroup], ...] = (
    GridOptions,
    OutputOptions,
    VerdictOptions,
    ProbeOptions,
    MakingOptions,
    MachineOptions,
)
