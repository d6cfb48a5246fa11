"""Defines `selfcorrect run`, and the same command for a sweep file that is run as a script."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from selfcorrect.cli.common import Command, plain_failures
from selfcorrect.cli.options import GroupedOption, given, options_of, study_options
from selfcorrect.cli.sweep_files import find_sweep_file, hand_over_if_loading, load_sweep
from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.numbers import SMALLEST_MODEL, parse_number, split_size
from selfcorrect.config.options import GROUPS, GridOptions, OutputOptions
from selfcorrect.config.parsing import parse_options
from selfcorrect.config.presets import SweepDefinition
from selfcorrect.models.spec import ServedModel
from selfcorrect.runtime.process_settings import borrowed_process, collect_rarely
from selfcorrect.studies import TASKS

_LOADED = "selfcorrect.loaded"
_MOST_USED = ("--preset", "--model", "--task", "--condition", "--limit", "--out", "--name", "--dry-run")


def run_options(sweep: SweepDefinition | None) -> list[click.Parameter]:
    served = GroupedOption(
        ["--served"],
        nargs=3,
        multiple=True,
        metavar="URL MODEL SIZE",
        help="A model behind an OpenAI-compatible server, with its size, such as 8B. Repeatable.",
        group=GridOptions.title,
    )
    dry_run = GroupedOption(
        ["--dry-run"],
        is_flag=True,
        help="Show what would be computed and downloaded, and load no weights.",
        group=OutputOptions.title,
    )
    preset, model, *others = options_of(*GROUPS)
    options = [preset, model, served, *others, dry_run, *study_options(sweep)]
    for option in options:
        if isinstance(option, GroupedOption) and option.opts[0] in _MOST_USED:
            option.group = "Most used"  # --help orders its headings by their first options, and --preset comes first.
    return options


def _served(url: str, name: str, size: str) -> ServedModel:
    number, unit = split_size(size)
    try:
        parameters = parse_number(number) * unit
    except ValueError as error:
        raise InputError(f"--served takes URL MODEL SIZE, and the size {size!r} {error}.") from error
    if parameters < SMALLEST_MODEL:
        raise InputError(f"the size of {name} is {size}. Give it a unit, as in 8B or 135M.")
    return ServedModel(name, url=url, size=parameters)


def with_served(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user set, with each --served turned into a model."""
    models = options["models"] + tuple(_served(*words) for words in options["served"])
    return given(options | {"models": models, "served": None, "dry_run": None})


def _run(sweep: SweepDefinition, file: Path | None, options: dict[str, Any]) -> NoReturn:
    collect_rarely()
    parsed = parse_options(sweep, with_served(options), file)
    with borrowed_process():
        from selfcorrect.driver.entry import dry_run_sweep, run_sweep

        if options["dry_run"]:
            dry_run_sweep(sweep, parsed)
        else:
            run_sweep(sweep, parsed)
    sys.exit(0)


class SweepCommand(Command):
    """A command that takes a sweep file and the options of `run`.

    The file's tasks may declare options of their own, so it is loaded before parsing if an option is unknown or help is
    asked for.
    """

    def __init__(self, *args: Any, params: Sequence[click.Parameter], **kwargs: Any) -> None:
        self._own = [click.Argument(["file"], metavar="[SWEEP.py|STUDY]", required=False), *params]
        super().__init__(*args, params=[*self._own, *run_options(None)], **kwargs)

    def _params_for(self, sweep: SweepDefinition) -> list[click.Parameter]:
        options = run_options(sweep)
        if taken := {flag for option in options for flag in option.opts} & {
            flag for param in self._own for flag in param.opts
        }:
            raise InputError(f"this sweep has an option {min(taken)}, and so has `selfcorrect {self.name}`. Rename it.")
        return [*self._own, *options]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        parser = self.make_parser(
            click.Context(
                self, ctx.parent, ignore_unknown_options=True, resilient_parsing=True, **self.context_settings
            )
        )
        values, unknown, _ = parser.parse_args(list(args))
        left = [word for word in (values.get("file"), *unknown) if isinstance(word, str)]
        files = [Path(word) for word in left if word.endswith(".py") and Path(word).is_file()]
        if files and (len(left) > 1 or {"-h", "--help"} & set(args)):
            with plain_failures():
                sweep = load_sweep(files[0])
                ctx.meta[_LOADED] = files[0], sweep, self._params_for(sweep)
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        usual = super().get_params(ctx)
        return [*ctx.meta[_LOADED][2], usual[-1]] if _LOADED in ctx.meta else usual


def named_sweep(ctx: click.Context, file: str | None) -> tuple[SweepDefinition, Path]:
    """Return the sweep of a file or a study, and the file's path. The default is the study `grid`."""
    path = find_sweep_file(file or "grid")
    loaded, sweep, _ = ctx.meta.get(_LOADED, (None, None, None))
    return sweep if loaded == path else load_sweep(path), path


@click.command("run", cls=SweepCommand, epilog=f"Tasks: {', '.join(TASKS)}.")
@click.pass_context
def run_command(ctx: click.Context, /, file: str | None, **options: Any) -> None:
    """Run a sweep, by default the self-correction grid. Only what is not yet stored is computed.

    \b
    Studies: grid, personas, biased_reasoning, wording, overcorrection, contested, entropy.
    Studies that train models: rlhf, distill, consistency. A simulation: planted.

    \b
    Examples:
      selfcorrect run --preset quick
      selfcorrect run --preset olmo2 --dry-run
      selfcorrect run --model HuggingFaceTB/SmolLM2-360M-Instruct --task bbq --limit 400
      selfcorrect run --task questions.xlsx --instruction "Do not guess."
      selfcorrect run personas --preset quick
    """
    _run(*named_sweep(ctx, file), options)


def run_sweep_file(sweep: SweepDefinition, file: str | None, arguments: Sequence[str] | None) -> NoReturn:
    """Run a sweep with the command line's options, for `Sweep.main`."""
    hand_over_if_loading(sweep)
    presets = "".join(f"\n  {name}: {preset.about}" for name, preset in sweep.presets.items())
    script = Path(file or "sweep.py").name
    examples = f"Examples:\n  python {script} --dry-run\n  python {script} --model ./checkpoint-100 --limit 400"
    about = "Run this sweep. Only what is not yet stored is computed."
    with plain_failures():
        params = run_options(sweep)

    @click.command(
        cls=Command,
        params=params,
        help="\n\n\b\n".join([about, f"Presets:{presets}", examples]),
        epilog=run_command.epilog,
    )
    def command(**options: Any) -> None:
        _run(sweep, Path(file) if file else None, options)

    command.main(arguments)
