"""Makes one size, as one of the job's workers, resuming from what the job's folder holds."""

import gc
import json
import math
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from selfcorrect.common.errors import InputError, ModelError, describe
from selfcorrect.common.files import write_atomically
from selfcorrect.common.formatting import short_count
from selfcorrect.engine.builtin.cpu import keep_freed_memory
from selfcorrect.models.checkpoint import Checkpoint
from selfcorrect.models.contents import GENERATION_CONFIG, is_tokenizer
from selfcorrect.models.hub import HubFiles
from selfcorrect.models.layout import locate
from selfcorrect.models.made import MadeFrom
from selfcorrect.models.weights.loading import read_model, reading_files
from selfcorrect.models.weights.shards import Shard
from selfcorrect.training.job import TrainingProgress
from selfcorrect.training.saving import Saver
from selfcorrect.training.sizes.healing import Healer, Rows, Targets, merged, pack, predictions
from selfcorrect.training.sizes.job import SizeJob, rows_to_measure
from selfcorrect.training.sizes.own_maker import OwnMaker
from selfcorrect.training.sizes.pruning import anatomy_of, measuring_influence, prune
from selfcorrect.training.sizes.shapes import TOLERANCE, Cut
from selfcorrect.training.workers import WorkerGroup

# The most tokens of one text. The beginnings of many texts exercise more of a model than a few whole ones do.
_LONGEST_HEALED, _LONGEST_MEASURED = 256, 128
_SAVE_SECONDS = 60
_MOST_POINTS = 200
_TARGETS, _HOST = "targets", torch.device("cpu")


def _read(job: SizeJob, folder: Path, device: torch.device | None = None) -> Any:
    """Load a model. One that is to be sharded starts in main memory."""
    workers = WorkerGroup.here()
    device = device or (workers.device if workers.size == 1 else _HOST)
    with reading_files():
        return read_model(folder, getattr(torch, job.settings.dtype), Shard(), device)


def read_parent(job: SizeJob, device: torch.device | None = None) -> Any:
    return _read(job, job.base.weights.folder(), device)


def _rows(job: SizeJob, count: int, longest: int, purpose: str) -> Rows:
    longest = min(longest, job.base.architecture.context or longest)
    return pack(job.examples, job.base.chat(), count, longest, f"{purpose} {job.settings.seed}")


def rows_to_heal(job: SizeJob) -> Rows:
    return _rows(job, job.steps[-1] * job.settings.batch_size, _LONGEST_HEALED, "heal")


def cut(model: Any, way: Cut, job: SizeJob, influence: torch.Tensor) -> None:
    anatomy = anatomy_of(model)
    # These rows are not those for healing, since little is left to learn on rows that the cut was fitted to.
    rows = _rows(job, count := rows_to_measure(job.tokens, anatomy.shape.units), _LONGEST_MEASURED, "measure")
    passes = [partial(model.base_model, **rows.inputs(row)) for row in range(count)]
    prune(model, anatomy.cut_to(job.size, way), influence, passes)


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _save(model: Any, folder: Path, state: dict[str, torch.Tensor] | None = None) -> None:
    model.config.architectures = [type(model).__name__]
    # The parent's files may have had the names of a multimodal model, which this is no longer.
    model.save_pretrained(folder, state_dict=state, save_original_format=model.config.model_type == "gpt_neox")


def _store_predictions(parent: Any, rows: Rows, folder: Path, workers: WorkerGroup) -> torch.Tensor:
    """Store this process's share of the parent's predictions, and return the influence of each layer."""
    local, num_real = workers.share(range(len(rows.tokens_RT)))
    with measuring_influence(parent) as influence:
        save_file(predictions(parent, rows.only(local[:num_real]))._asdict(), folder / f"{_TARGETS}{workers.rank:04}")
    predictions(parent, rows.only(local[num_real:]))
    return workers.summed(influence).cpu()


def _stored_predictions(folder: Path) -> Targets:
    shares = [load_file(path) for path in sorted(folder.glob(f"{_TARGETS}*"))]
    count = sum(len(share["tokens_RTK"]) for share in shares)
    joined = {name: each.new_empty(count, *each.shape[1:]) for name, each in shares[0].items()}
    for rank, share in enumerate(shares):
        for name, each in share.items():
            joined[name][rank :: len(shares)] = each
    return Targets(**joined)


def _cut_and_store(job: SizeJob, way: Cut, rows: Rows, folder: Path, workers: WorkerGroup) -> None:
    partial_folder = job.folder / ".partial"
    if workers.is_first:
        job.record(TrainingProgress(stage="reading the text with its parent"))
        _emptied(partial_folder)
    workers.wait()
    influence = _store_predictions(workers.place(read_parent(job)), rows, partial_folder, workers)
    gc.collect()
    # Sharded weights cannot be cut, and a whole parent would leave its device no room to refit an MLP.
    model = read_parent(job, _HOST)
    if workers.is_first:
        job.record(TrainingProgress(stage=f"cutting its parent in {way}"))
    cut(model, way, job, influence)
    state = workers.state_to_save(model, dict(model.named_parameters())) if workers.size > 1 else None
    if workers.is_first:
        _save(model, partial_folder, state)
        _emptied(folder.parent)
        partial_folder.rename(folder)
    workers.wait()


def _heal(
    job: SizeJob, rows: Rows, folder: Path, progress: TrainingProgress, workers: WorkerGroup
) -> dict[str, torch.Tensor]:
    healer = Healer(_read(job, folder), job, rows, _stored_predictions(folder))
    saver, losses_path = Saver(job, workers, healer.model, healer.weights, healer.optimizer), folder.parent / "losses"
    losses: list[float] = json.loads(losses_path.read_bytes()) if losses_path.exists() else []
    if done := max((step for step in saver.stored_steps() if step <= len(losses)), default=0):
        saver.restore(done)
    del losses[done:]
    total, saved_at = job.steps[-1], time.monotonic()
    stride = math.ceil(total / _MOST_POINTS)
    for step in range(done + 1, total + 1):
        losses.append(healer.take_step(step))
        if not math.isfinite(losses[-1]):
            raise ModelError(f"its healing diverged at step {step}")
        parts = (losses[start : start + stride] for start in range(0, step, stride))
        progress.curves["kl"] = [(min(step, n * stride), sum(part) / len(part)) for n, part in enumerate(parts, 1)]
        progress.step = min(step, total - 1)  # The last step counts once the model is saved.
        if workers.is_first:
            write_atomically(losses_path, json.dumps(losses).encode())
            job.record(progress)
        if workers.total(time.monotonic() - saved_at >= _SAVE_SECONDS):
            saver.keep_state(step)
            saved_at = time.monotonic()
    return workers.gathered(healer.weights)


def _run_maker(job: SizeJob, maker: OwnMaker, out: Path) -> None:
    job.record(TrainingProgress(stage=f"running {maker.name}"))
    try:
        maker.function(parent=job.base.weights.folder(), size=job.size, out=out, seed=job.settings.seed)
    except Exception as error:
        raise ModelError(f"{maker.name} raised {describe(error)}") from error


def _complete(job: SizeJob, out: Path) -> None:
    """Give the made model its parent's tokenizer and a made.json, and check that it has the requested size."""
    weights = job.base.weights
    if not any(is_tokenizer(path.name) for path in out.iterdir()):
        job.base.tokenizer.copy_to(out)
        if job.base.further_end_tokens:
            write_atomically(
                out / GENERATION_CONFIG, json.dumps({"eos_token_id": sorted(job.base.end_tokens)}).encode()
            )
    try:
        size = Checkpoint.at(locate(str(out)), None).footprint.parameters
    except (InputError, ModelError) as error:
        raise ModelError(f"what was made is not a complete transformers model: {str(error).rstrip('.')}") from error
    if abs(size / job.size - 1) > TOLERANCE:
        raise ModelError(
            f"it came out at {short_count(size)}, which is not within {TOLERANCE:.0%} of the requested size"
        )
    is_own = isinstance(job.way, OwnMaker)
    MadeFrom(
        parent=f"{weights.repo}@{weights.commit}" if isinstance(weights, HubFiles) else job.base_name,
        parent_hashes=job.base.identity,
        family=job.family,
        recipe=job.way.name if isinstance(job.way, OwnMaker) else job.way,
        seed=job.settings.seed,
        tokens=None if is_own else job.tokens,
        data=None if is_own else job.text_name,
        data_hash=None if is_own else job.text_hash,
    ).write(out)


def make(job: SizeJob) -> None:
    keep_freed_memory()
    progress, resume, out = TrainingProgress(), job.folder / "resume", job.folder / ".partial"
    workers = WorkerGroup.here()
    if isinstance(job.way, OwnMaker):
        _run_maker(job, job.way, _emptied(out))
    else:
        rows = rows_to_heal(job)
        if not (resume / "cut").is_dir():
            _cut_and_store(job, job.way, rows, resume / "cut", workers)
            gc.collect()  # A sharded model refers to itself, and would stay on the device.
        trained = _heal(job, rows, resume / "cut", progress, workers)
        if not workers.is_first:
            return
        _save(merged(_read(job, resume / "cut", _HOST), job, trained), _emptied(out))
    _complete(job, out)
    shutil.rmtree(job.checkpoint(), ignore_errors=True)
    out.rename(job.checkpoint())
    progress.step, progress.is_over = job.steps[-1], True
    job.record(progress)
    for leftover in (resume, job.folder / "states"):
        shutil.rmtree(leftover, ignore_errors=True)
