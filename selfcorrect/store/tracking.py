"""Mirrors a stored sweep into MLflow."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import filelock

from selfcorrect.errors import describe
from selfcorrect.files import digest
from selfcorrect.store.manifest import TrainingRecord
from selfcorrect.store.root import Root
from selfcorrect.store.runs import Run, runs_of
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.viewing import OFFLINE, follow_move, server, without_password

_SETTINGS = {
    **OFFLINE,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # With MLflow's defaults, a server that is down holds each call for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
_OWNER, _VERSION = "selfcorrect.owner", "selfcorrect.version"
_MAX_SAMPLE_BYTES = 100_000_000


class TrackingError(Exception):
    """MLflow could not be reached or refused the runs. The store is unaffected."""


def _client(root: Root) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow.MlflowClient(server() or root.database_uri)


def _experiment(client: Any, folder: SweepFolder) -> str:
    experiment = client.get_experiment_by_name(folder.name)
    if experiment is None:
        # A server chooses where artifacts go. A database would put them under the current folder.
        is_database = (server() or "sqlite:").startswith(("sqlite:", "postgresql", "mysql", "mssql"))
        location = (folder.root.artifacts.resolve() / folder.name).as_uri() if is_database else None
        # Without the tag, the UI opens on its page for traces.
        return str(
            client.create_experiment(folder.name, location, {"mlflow.experimentKind": "custom_model_development"})
        )
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _logged_runs(client: Any, experiment: str, owner: str) -> list[Any]:
    runs, page = [], None
    while page is None or page.token:
        page = client.search_runs([experiment], f"tags.`{_OWNER}` = '{owner}'", page_token=page.token if page else None)
        runs += page
    return runs


def _log(client: Any, experiment: str, run: Run, tags: dict[str, str], folder: SweepFolder) -> None:
    from mlflow.entities import Metric, Param

    run_id = client.create_run(
        experiment, tags=run.tags | tags | {"kind": run.kind}, run_name=run.name[:250]
    ).info.run_id
    now = int(time.time() * 1000)
    metrics = [Metric(key, value, now, step) for key, value, step in run.metrics]
    client.log_batch(run_id, metrics, [Param(name, value) for name, value in run.params.items()])
    if run.kind == "sweep":
        for path in folder.path.glob("[!.]*"):
            if path.is_file():
                client.log_artifact(run_id, str(path))
            elif sum(each.stat().st_size for each in path.rglob("*")) <= _MAX_SAMPLE_BYTES:
                client.log_artifacts(run_id, str(path), path.name)
    client.set_terminated(run_id, "FAILED" if run.failed else "FINISHED")


@contextmanager
def _as_tracking_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever goes wrong in MLflow must not stop a sweep.
        raise TrackingError(without_password(describe(error))[:240]) from error


def open_experiment(folder: SweepFolder) -> tuple[Any, str]:
    """MLflow's client, and the id of the sweep's experiment."""
    # Two sweeps that create one SQLite database at once would leave it half migrated.
    with _as_tracking_error(), filelock.FileLock(folder.root.path / ".mlflow.lock"):
        client = _client(folder.root)
        if server() is None:
            follow_move(folder.root)
        return client, _experiment(client, folder)


def log_training(folder: SweepFolder, records: Sequence[TrainingRecord]) -> None:
    """Add to each job's run the steps that it lacks, so that its curves grow while it trains."""
    client, experiment = open_experiment(folder)
    from mlflow.entities import Metric, Param

    for record in records:
        owner, now = digest(folder.root.identifier(), folder.name, record.key), int(time.time() * 1000)
        with _as_tracking_error():
            tags = {_OWNER: owner, "kind": "training"}
            found = _logged_runs(client, experiment, owner)
            run = found[0] if found else client.create_run(experiment, tags=tags, run_name=record.name[-250:])
            if run.info.status == "FINISHED":
                continue
            run_id, values = run.info.run_id, []
            for name, points in record.curves.items():
                logged = {metric.step for metric in client.get_metric_history(run_id, name)}
                values += [Metric(name, value, now, step) for step, value in points if step not in logged]
            for end, value in zip(("", "_ci_low", "_ci_high"), record.held_out_accuracy or (), strict=False):
                values.append(Metric(f"held_out_accuracy{end}", value, now, record.steps))
            about = {"base": record.base, "folder": record.folder, "examples": record.examples, **record.settings}
            client.log_batch(run_id, values, [] if run.data.params else [Param(k, str(v)) for k, v in about.items()])
            if record.warning:
                client.set_tag(run_id, "problem", record.warning)
            if record.is_over or record.problem:
                client.set_terminated(run_id, "FAILED" if record.problem or record.divergence else "FINISHED")


def log_sweep(folder: SweepFolder) -> None:
    """Make the experiment's active runs those of the stored sweep, writing only what differs.

    Runs that the sweep no longer has are deleted the way MLflow does it, which keeps them restorable.
    """
    manifest = folder.manifest()
    notes = "\n\n".join(manifest.notes)
    wanted = {digest(run.version, notes): run for run in runs_of(folder, manifest)}
    owner = digest(folder.root.identifier(), folder.name)
    log_training(folder, manifest.training)
    client, experiment = open_experiment(folder)
    with _as_tracking_error():
        outdated = []
        for run in _logged_runs(client, experiment, owner):
            # A run still marked as running was interrupted while it was being written.
            if run.info.status == "RUNNING" or wanted.pop(run.data.tags.get(_VERSION), None) is None:
                outdated.append(run.info.run_id)
        for run_id in outdated:
            client.set_tag(run_id, "superseded", "true")
            client.delete_run(run_id)
        for version, run in wanted.items():
            _log(client, experiment, run, {_OWNER: owner, _VERSION: version, "mlflow.note.content": notes}, folder)
