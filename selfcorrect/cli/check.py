"""`selfcorrect check`."""

import sys
from functools import partial

import click

from selfcorrect.cli.common import Command
from selfcorrect.models.footprint import DTYPE_BYTES


@click.command(cls=Command)
@click.option("--model", "name", required=True, metavar="ID[@REVISION]", help="A hub id or a folder.")
@click.option("--dtype", type=click.Choice(list(DTYPE_BYTES), case_sensitive=False), help="[default: as in a sweep]")
@click.option(
    "--engine",
    type=click.Choice(["auto", "builtin", "vllm"], case_sensitive=False),
    default="auto",
    help="The engine to check.  [default: as in a sweep]",
)
@click.option("--vllm-python", metavar="PATH", help="Check the vLLM of this Python.")
@click.option("--shards", type=click.IntRange(1, 10**4), default=1, metavar="N", help="Split the model over N devices.")
@click.option("--compile/--no-compile", "compiles", default=True, help="Try compiled layers too.  [default: yes]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(
    name: str, dtype: str | None, engine: str, vllm_python: str | None, shards: int, compiles: bool, as_json: bool
) -> None:
    """Check an engine's numbers against a plain forward pass, on this machine.

    It exits with status 1 if a check fails.

    \b
    Examples:
      selfcorrect check --model HuggingFaceTB/SmolLM2-135M-Instruct
      selfcorrect check --model allenai/OLMo-2-0325-32B-Instruct --shards 2 --json
    """
    from selfcorrect.engine.check import run_check
    from selfcorrect.engine.check_target import prepare_target

    say = partial(click.echo, err=True)
    target = prepare_target(name, dtype=dtype, engine=engine, vllm_python=vllm_python, compiles=compiles, say=say)
    sys.exit(run_check(name, target, shards, as_json=as_json))
