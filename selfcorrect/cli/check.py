"""`selfcorrect check`."""

import sys
from functools import partial

import click

from selfcorrect.cli.common import Command
from selfcorrect.common.errors import InputError, ModelError, describe
from selfcorrect.common.formatting import short_bytes
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS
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
    from selfcorrect.engine.builtin.source import Builtin
    from selfcorrect.engine.check import CheckTarget, choose_dtype, run_check, takes_vllm
    from selfcorrect.engine.hardware import probe, usable, wide_dtype
    from selfcorrect.engine.resolve import resolve
    from selfcorrect.models.hub import retry_when_rate_limited

    dtype = choose_dtype(dtype)
    (model,) = resolve([name])
    if not (checkpoint := model.checkpoint):
        raise InputError(f"{name}: {model.problem}.")
    try:
        checkpoint.chat()
    except ModelError as error:
        raise InputError(f"{name}: {error}.") from error
    dtype = checkpoint.architecture.dtype_for(dtype, lambda: wide_dtype([usable(probe())]))
    on_vllm = takes_vllm(engine, vllm_python, checkpoint.weights.folder(), checkpoint.architecture.vllm_obstacle)
    if not on_vllm and (obstacle := Builtin(checkpoint).obstacle()):
        raise InputError(f"{name}: {obstacle}.")
    for note in model.notes:
        click.echo(f"{name}: {note}", err=True)
    for download in checkpoint.downloads:
        if missing := download.missing():
            click.echo(f"Downloading {short_bytes(sum(file.num_bytes for file in missing))} of weights.", err=True)
            try:
                retry_when_rate_limited(partial(download.fetch, missing), DEFAULT_TIMEOUTS)
            except Exception as error:  # The HTTP client's own errors share no base with the hub's.
                raise InputError(f"cannot download {download.repo} ({describe(error, 200)}).") from error
    weights, adapter, tokenizer = checkpoint.folders()
    subject = CheckTarget(weights, dtype, adapter, tokenizer, compiles, on_vllm, vllm_python)
    sys.exit(run_check(name, subject, shards, as_json=as_json))
