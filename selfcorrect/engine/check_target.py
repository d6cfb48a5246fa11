"""Prepares a model for `selfcorrect check`, by looking it up and downloading it as a sweep would.

This is apart from `check`, which must also run where only torch and transformers are installed.
"""

from collections.abc import Callable
from functools import partial

from selfcorrect.common.errors import InputError, ModelError, describe
from selfcorrect.common.formatting import short_bytes
from selfcorrect.common.timeouts import DEFAULT_TIMEOUTS
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.check import CheckTarget, choose_dtype, takes_vllm
from selfcorrect.engine.hardware import probe, usable, wide_dtype
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.hub import retry_when_rate_limited


def _download(checkpoint: Checkpoint, say: Callable[[str], None]) -> None:
    for download in checkpoint.downloads:
        if missing := download.missing():
            say(f"Downloading {short_bytes(sum(file.num_bytes for file in missing))} of weights.")
            try:
                retry_when_rate_limited(partial(download.fetch, missing), DEFAULT_TIMEOUTS)
            except Exception as error:  # The HTTP client's own errors share no base with the hub's.
                raise InputError(f"cannot download {download.repo} ({describe(error, 200)}).") from error


def prepare_target(
    name: str, *, dtype: str | None, engine: str, vllm_python: str | None, compiles: bool, say: Callable[[str], None]
) -> CheckTarget:
    """Return the named model's files, with the dtype and the engine in which a sweep would run it."""
    dtype = choose_dtype(dtype)
    (model,) = resolve([name])
    checkpoint = model.checkpoint
    if not checkpoint:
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
        say(f"{name}: {note}")
    _download(checkpoint, say)
    weights, adapter, tokenizer = checkpoint.folders()
    return CheckTarget(weights, dtype, adapter, tokenizer, compiles, on_vllm, vllm_python)
