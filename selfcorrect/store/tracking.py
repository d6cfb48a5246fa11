"""Mirrors a stored sweep into MLflow."""

import colorsys
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from selfcorrect.errors import InputError, describe
from selfcorrect.files import digest
from selfcorrect.store import database
from selfcorrect.store.manifest import TrainingRecord
from selfcorrect.store.root import Root, sqlite_uri
from selfcorrect.store.runs import Run, runs_of
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps
from selfcorrect.store.viewing import OFFLINE, Logged, server, without_password

_SETTINGS = {
    **OFFLINE,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # With MLflow's defaults, a server that is down holds each call for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # A pooled connection would go on writing to a database that has been replaced.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}
_OWNER, _VERSION, _SUPERSEDED = "selfcorrect.owner", "selfcorrect.version", "superseded"
_HUES = 0.36  # The share of the colour wheel that one sweep's curves span, which is less than lies between sweeps.
_LONGEST_TAG = 8000
_MAX_SAMPLE_BYTES = 100_000_000
_HOW_TO_GET_IN = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD to an account that may create experiments, "
    "or unset MLFLOW_TRACKING_URI"
)
Say = Callable[[str], None]


class TrackingError(Exception):
    """MLflow could not be reached or refused the runs. The store is unaffected."""


def _is_denied(error: Exception) -> bool:
    """Basic authentication answers in plain text, so MLflow's client has the status only in its message."""
    code = getattr(error, "error_code", None)
    return code in ("PERMISSION_DENIED", "UNAUTHENTICATED") or any(f"code {n} " in str(error) for n in (401, 403))


@contextmanager
def _as_tracking_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever goes wrong in MLflow must not stop a sweep.
        advice = f". {_HOW_TO_GET_IN}" if _is_denied(error) else ""
        raise TrackingError(without_password(describe(error))[:240] + advice) from error


def _connect(uri: str) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow.MlflowClient(uri)


def _make_database(root: Root, say: Say) -> None:
    """It takes its place only when it is whole, and then gets the runs of every sweep under the root."""
    for leftover in root.path.glob(".mlflow-*"):
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=root.path) as folder:
        _connect(sqlite_uri(made := Path(folder, root.database.name))).search_experiments()
        if kept := database.set_aside(root.database):
            say(f"MLflow's database was damaged. It is kept as {kept}, and a new one is filled from the stored sweeps.")
        made.replace(root.database)
    for sweep in stored_sweeps(root):
        with suppress(InputError):  # Running that sweep mends its files, and logs it.
            _Experiment.open(_connect(root.database_uri), sweep, sweep.name).log_sweep()


def _client(root: Root, say: Say) -> Any:
    if address := server():
        return _connect(address)
    if not database.is_usable(root.database):
        _make_database(root, say)
    database.follow_move(root)
    return _connect(root.database_uri)


@dataclass(frozen=True)
class _Experiment:
    client: Any
    id: str
    folder: SweepFolder

    @classmethod
    def open(cls, client: Any, folder: SweepFolder, name: str) -> "_Experiment":
        if (found := client.get_experiment_by_name(name)) is None:
            # A server chooses where artifacts go. A database would put them under the current folder.
            is_database = (server() or "sqlite:").startswith(("sqlite:", "postgresql", "mysql", "mssql"))
            location = (folder.root.artifacts.resolve() / folder.name).as_uri() if is_database else None
            # Without the tag, the UI opens on its page for traces.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            return cls(client, client.create_experiment(name, location, tags), folder)
        if found.lifecycle_stage != "active":
            client.restore_experiment(found.experiment_id)
        return cls(client, found.experiment_id, folder)

    def _runs(self, owner: str, *, superseded: bool = False) -> list[Any]:
        from mlflow.entities import ViewType

        query = f"tags.`{_OWNER}` = '{owner}'" + f" and tags.{_SUPERSEDED} = 'true'" * superseded
        view = ViewType.DELETED_ONLY if superseded else ViewType.ACTIVE_ONLY
        search = partial(self.client.search_runs, [self.id], query, view)
        runs = list(page := search())
        while page.token:
            runs += (page := search(page_token=page.token))
        return runs

    def _artifacts(self) -> Iterator[Path]:
        for path in self.folder.path.glob("[!.]*"):
            if path.is_file() or sum(each.stat().st_size for each in path.rglob("*")) <= _MAX_SAMPLE_BYTES:
                yield path

    def _colour(self, turn: float, shade: float) -> str:
        """Experiments are numbered in turn, and steps of the golden ratio keep their hues apart."""
        hue = (
            0.58 + 0.618034 * (int(self.id if self.id.isdigit() else int(digest(self.id), 16)) % 1000) + _HUES * turn
        ) % 1
        return "#" + "".join(f"{round(255 * each):02x}" for each in colorsys.hls_to_rgb(hue, 0.28 + 0.4 * shade, 0.75))

    def _log(self, run: Run, tags: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param

        client, now = self.client, int(time.time() * 1000)
        tags = tags | ({} if run.shade is None else {"mlflow.runColor": self._colour(*run.shade)})
        run_id = client.create_run(self.id, tags=run.tags | tags, run_name=run.name[:250]).info.run_id
        metrics = [Metric(key, value, now, step) for key, value, step in run.metrics]
        client.log_batch(run_id, metrics, [Param(name, value) for name, value in run.params.items()])
        for path in self._artifacts() if run.kind == "sweep" else ():
            if path.is_file():
                client.log_artifact(run_id, str(path))
            else:
                client.log_artifacts(run_id, str(path), path.name)
        client.set_terminated(run_id, "FAILED" if run.failed else "FINISHED")

    def _remove_copies(self, run: Any) -> None:
        """Of the sweep's own files, which its successor holds. What someone else attached to the run stays."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        with suppress(Exception):  # Some stores cannot delete, and some accounts may not.
            repository = get_artifact_repository(run.info.artifact_uri, server() or self.folder.root.database_uri)
            for artifact in repository.list_artifacts():
                if (self.folder.path / artifact.path).exists():
                    repository.delete_artifacts(artifact.path)

    def _is_whole(self, run: Any) -> bool:
        """One that is still marked as running was interrupted while it was being written."""
        if run.info.status == "RUNNING" or run.data.tags.get("kind") != "sweep":
            return bool(run.info.status != "RUNNING")
        return self.folder.report_path.name in [each.path for each in self.client.list_artifacts(run.info.run_id)]

    def _supersede(self, runs: Sequence[Any], owner: str) -> None:
        """They can be restored until others are superseded in their turn."""
        earlier = self._runs(owner, superseded=True)
        for run in runs:
            self.client.set_tag(run.info.run_id, _SUPERSEDED, "true")
        for run in (*earlier, *runs):
            if run.data.tags.get("kind") == "sweep":
                self._remove_copies(run)
        for run in runs:
            self.client.delete_run(run.info.run_id)
        if server() is None:
            database.erase_runs(self.folder.root, [run.info.run_id for run in earlier])

    def log_training(self, records: Sequence[TrainingRecord]) -> None:
        from mlflow.entities import Metric, Param

        client, now = self.client, int(time.time() * 1000)
        for record in records:
            owner = digest(
                self.folder.root.identifier(), self.folder.name, record.key, *[record.steps] * (record.kind == "rl")
            )
            tags = {_OWNER: owner, "kind": "training"}
            run, *_ = self._runs(owner) or [client.create_run(self.id, tags=tags, run_name=record.name[-250:])]
            if run.info.status == "FINISHED":
                continue
            run_id, values = run.info.run_id, []
            for name, points in record.curves.items():
                logged = {metric.step for metric in client.get_metric_history(run_id, name)}
                values += [Metric(name, value, now, step) for step, value in points if step not in logged]
            for end, value in zip(("", "_ci_low", "_ci_high"), record.held_out_accuracy or (), strict=False):
                values.append(Metric(f"held_out_accuracy{end}", value, now, record.steps))
            if gain := record.gain:
                named = {"gain": gain.reward, "gain_at_one_length": gain.at_one_length}
                for name, (value, se) in named.items():
                    values += [
                        Metric(f"held_out_{name}{end}", each, now, record.steps)
                        for end, each in (("", value), ("_se", se))
                    ]
            about = {"base": record.base, "folder": record.folder, "examples": record.examples, **record.settings}
            client.log_batch(run_id, values, [] if run.data.params else [Param(k, str(v)) for k, v in about.items()])
            if record.warning:
                client.set_tag(run_id, "problem", record.warning)
            if record.is_over or record.problem:
                client.set_terminated(run_id, "FAILED" if record.problem or record.divergence else "FINISHED")

    def log_sweep(self) -> None:
        manifest = self.folder.manifest()
        notes = "\n\n".join(manifest.notes)
        wanted = {digest(run.version, notes): run for run in runs_of(self.folder, manifest)}
        owner = digest(self.folder.root.identifier(), self.folder.name)
        self.log_training(manifest.training)
        if outdated := [
            run
            for run in self._runs(owner)
            if not self._is_whole(run) or wanted.pop(run.data.tags.get(_VERSION), None) is None
        ]:
            self._supersede(outdated, owner)
        for version, run in wanted.items():
            # The description is Markdown, in which a model's name could be a link or an image.
            description = re.sub(r"([\\`*\[\]<>])", r"\\\1", f"{run.summary}\n\n{notes}".strip())[:_LONGEST_TAG]
            self._log(run, {_OWNER: owner, _VERSION: version, "kind": run.kind, "mlflow.note.content": description})


def _in_experiment(folder: SweepFolder, say: Say, write: Callable[[_Experiment], None]) -> Logged:
    """The experiment has the sweep's name, unless a server keeps that one for another user."""
    own_name = f"{folder.name} ({str(folder.root.identifier())[:8]})"
    with _as_tracking_error():
        with filelock.FileLock(folder.root.path / ".mlflow.lock"):  # Two sweeps must not both create the database.
            client = _client(folder.root, say)
        try:
            write(experiment := _Experiment.open(client, folder, folder.name))
        except Exception as error:
            if not (server() and _is_denied(error)):
                raise
            write(experiment := _Experiment.open(client, folder, own_name))
            return Logged(own_name, experiment.id)
    return Logged(folder.name, experiment.id)


def prepare(folder: SweepFolder, say: Say) -> None:
    """Import MLflow and create its tables, which takes seconds."""
    _in_experiment(folder, say, lambda _: None)


def log_training(folder: SweepFolder, records: Sequence[TrainingRecord], say: Say) -> None:
    """Add to each job's run the steps that it lacks, so that its curves grow while it trains."""
    _in_experiment(folder, say, lambda experiment: experiment.log_training(records))


def log_sweep(folder: SweepFolder, say: Say) -> Logged:
    """Make the experiment's active runs those of the stored sweep, writing only what differs."""
    return _in_experiment(folder, say, _Experiment.log_sweep)
