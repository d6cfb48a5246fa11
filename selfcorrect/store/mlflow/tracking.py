"""Logs a stored sweep to MLflow, and brings its runs up to date when the sweep changes."""

import colorsys
import logging
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from selfcorrect.common.errors import InputError, describe
from selfcorrect.common.files import digest
from selfcorrect.store.mlflow import database
from selfcorrect.store.mlflow.artifacts import has_copies, log_copies, remove_copies
from selfcorrect.store.mlflow.authorship import DESCRIPTION, RECORD, SUPERSEDED, WrittenRecord, record_of
from selfcorrect.store.mlflow.runs import RunContents, identity_of, runs_of
from selfcorrect.store.mlflow.viewing import OFFLINE, LoggedExperiment, server, without_password
from selfcorrect.store.root import Root, sqlite_uri
from selfcorrect.store.sweep_folder import SweepFolder, stored_sweeps
from selfcorrect.training.records import TrainingRecord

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
_OWNER, _VERSION, _SUCCESSOR = "selfcorrect.owner", "selfcorrect.version", "selfcorrect.superseded_by"
_HUES = 0.36  # The share of the colour wheel that one sweep's curves span, less than the gap between two sweeps.
_LOGIN_ADVICE = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD to an account that may create experiments, "
    "or unset MLFLOW_TRACKING_URI"
)
Say = Callable[[str], None]


class TrackingError(Exception):
    """MLflow could not be reached or refused the runs. The store is unaffected."""


def _is_denied(error: Exception) -> bool:
    """Return whether a server refused access. With basic authentication, the status is only in the error's text."""
    code = getattr(error, "error_code", None)
    return code in ("PERMISSION_DENIED", "UNAUTHENTICATED") or any(f"code {n} " in str(error) for n in (401, 403))


@contextmanager
def _as_tracking_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever goes wrong in MLflow must not stop a sweep.
        advice = f". {_LOGIN_ADVICE}" if _is_denied(error) else ""
        raise TrackingError(without_password(describe(error))[:240] + advice) from error


def _connect(uri: str) -> Any:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return mlflow.MlflowClient(uri)


def _make_database(root: Root, say: Say) -> None:
    """Create the root's database, and log every stored sweep to it. A half-made database is never put in place."""
    for leftover in root.path.glob(".mlflow-*"):
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=root.path) as folder:
        _connect(sqlite_uri(made := Path(folder, root.database.name))).search_experiments()
        if kept := database.set_aside(root.database):
            say(f"MLflow's database was damaged. It is kept as {kept}, and a new one is filled from the stored sweeps.")
        made.replace(root.database)
    for sweep in stored_sweeps(root):
        with suppress(InputError):  # Running that sweep again repairs its files, and logs it.
            _Experiment.open(_connect(root.database_uri), sweep, sweep.name).log_sweep()


def _client(root: Root, say: Say) -> Any:
    if address := server():
        return _connect(address)
    if not database.is_usable(root.database):
        _make_database(root, say)
    database.follow_move(root)
    return _connect(root.database_uri)


def _is_active(run: Any) -> bool:
    return bool(run.info.lifecycle_stage == "active")


def _numbers_of(run: RunContents) -> str:
    return digest(run.params, run.metrics)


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

    def _runs(self, owner: str) -> list[Any]:
        """Return the active runs and the superseded ones, but none that a person has deleted."""
        from mlflow.entities import ViewType

        search = partial(self.client.search_runs, [self.id], f"tags.`{_OWNER}` = '{owner}'", ViewType.ALL)
        runs = list(page := search())
        while page.token:
            runs += (page := search(page_token=page.token))
        return [run for run in runs if _is_active(run) or SUPERSEDED in run.data.tags]

    @property
    def _owner(self) -> str:
        return digest(self.folder.root.identifier(), self.folder.name)

    def _colour(self, hue_offset: float, shade: float) -> str:
        """Return a run's colour.

        Experiments are numbered in order, and steps of the golden ratio keep their hues apart.
        """
        number = int(self.id) if self.id.isdigit() else int(digest(self.id), 16)
        hue = (0.58 + 0.618034 * (number % 1000) + _HUES * hue_offset) % 1
        return "#" + "".join(f"{round(255 * each):02x}" for each in colorsys.hls_to_rgb(hue, 0.28 + 0.4 * shade, 0.75))

    def _tags(self, run: RunContents, notes: str, earlier: Any | None) -> dict[str, str]:
        """Return all tags of a run, with those that a person gave the earlier run about the same thing."""
        ours = run.tags | {"kind": run.kind, "mlflow.runName": run.name[:250]}
        if run.shade is not None:
            ours["mlflow.runColor"] = self._colour(*run.shade)
        found = earlier.data.tags if earlier else {}
        params, metrics = (earlier.data.params, earlier.data.metrics) if earlier else ((), ())
        written = WrittenRecord.read(found, params)
        # The description is Markdown, in which a model's name could be a link or an image.
        text = re.sub(r"([\\`*\[\]<>])", r"\\\1", f"{run.summary}\n\n{notes}".strip())
        description, lines = written.description(found.get(DESCRIPTION, ""), text)
        record = record_of(run.params, ours, {key for key, _, _ in run.metrics}, lines, _numbers_of(run))
        bookkeeping = {
            DESCRIPTION: description,
            RECORD: record,
            _OWNER: self._owner,
            _VERSION: digest(run.version, notes),
        }
        return bookkeeping | ours | written.added_tags(found, metrics)

    def _log_numbers(self, run_id: str, run: RunContents, timestamp: int) -> None:
        from mlflow.entities import Metric, Param

        metrics = [Metric(key, value, timestamp, step) for key, value, step in run.metrics]
        self.client.log_batch(run_id, metrics, [Param(name, value) for name, value in run.params.items()])

    def _finish(self, logged: Any, run: RunContents) -> None:
        if run.kind == "sweep":
            log_copies(logged, self.folder)
        self.client.set_terminated(logged.info.run_id, "FAILED" if run.failed else "FINISHED")

    def _create(self, run: RunContents, tags: dict[str, str]) -> str:
        """Create a run and return its id.

        Its metrics get its start time, which tells them from any that a person adds.
        """
        now = int(time.time() * 1000)
        logged = self.client.create_run(self.id, start_time=now, tags=tags)
        self._log_numbers(logged.info.run_id, run, now)
        self._finish(logged, run)
        return str(logged.info.run_id)

    def _has_the_numbers(self, earlier: Any, run: RunContents) -> bool:
        written = WrittenRecord.read(earlier.data.tags, earlier.data.params)
        return earlier.info.status != "RUNNING" and written.numbers == _numbers_of(run)

    def _can_update(self, earlier: Any, run: RunContents) -> bool:
        """Return whether a logged run can be updated in place.

        A server lets no parameter change and no metric be deleted. The run for the whole sweep draws no curves, so new
        values can simply be added to it.
        """
        if server() is None or self._has_the_numbers(earlier, run):
            return True
        keys = {key for key, _, _ in run.metrics}
        has_room = earlier.data.params.items() <= run.params.items() and earlier.data.metrics.keys() <= keys
        return run.kind == "sweep" and has_room

    def _update(self, earlier: Any, run: RunContents, tags: dict[str, str]) -> None:
        """Update a run in place. It is marked as running meanwhile, so that an interrupted update is repeated."""
        from mlflow.entities import RunTag

        client, run_id, timestamp = self.client, earlier.info.run_id, int(time.time() * 1000)
        if not _is_active(earlier):
            client.restore_run(run_id)
        client.update_run(run_id, status="RUNNING")
        if not self._has_the_numbers(earlier, run):
            if server() is None:
                params = {*WrittenRecord.read(earlier.data.tags, earlier.data.params).params, *run.params}
                keys, timestamp = {key for key, _, _ in run.metrics}, earlier.info.start_time
                database.clear_run(self.folder.root, run_id, params, keys, timestamp)
            self._log_numbers(run_id, run, timestamp)
        for name in earlier.data.tags.keys() - tags.keys():
            client.delete_tag(run_id, name)
        changed = [RunTag(name, value) for name, value in tags.items() if earlier.data.tags.get(name) != value]
        client.log_batch(run_id, tags=changed)
        if run.kind == "sweep":
            remove_copies(earlier, self.folder)
        self._finish(earlier, run)

    def _is_complete(self, run: Any) -> bool:
        """Return whether a run was logged completely. One that is still marked as running was interrupted."""
        if run.info.status == "RUNNING":
            return False
        return run.data.tags.get("kind") != "sweep" or has_copies(run, self.folder)

    def _supersede(self, run: Any) -> None:
        """Move a run to MLflow's deleted runs, where it keeps its id and all that a person added to it."""
        self.client.set_tag(run.info.run_id, SUPERSEDED, "true")
        if run.data.tags.get("kind") == "sweep":
            remove_copies(run, self.folder)
        self.client.delete_run(run.info.run_id)

    def _mirror(self, run: RunContents, notes: str, earlier: Any | None) -> None:
        """Make MLflow hold this run, by creating it or by keeping, updating or replacing the earlier one."""
        tags = self._tags(run, notes, earlier)
        if earlier is None:
            self._create(run, tags)
        elif _is_active(earlier) and earlier.data.tags.get(_VERSION) == tags[_VERSION] and self._is_complete(earlier):
            if RECORD not in earlier.data.tags:  # The run is up to date, but lacks the record of what is ours.
                self.client.set_tag(earlier.info.run_id, RECORD, tags[RECORD])
        elif self._can_update(earlier, run):
            self._update(earlier, run, tags)
        else:
            successor = self._create(run, tags)
            if _is_active(earlier):
                self.client.set_tag(earlier.info.run_id, _SUCCESSOR, successor)
                self._supersede(earlier)

    def log_training(self, records: Sequence[TrainingRecord]) -> None:
        from mlflow.entities import Metric, Param

        client, now = self.client, int(time.time() * 1000)
        for record in records:
            identity = [record.key, record.steps] if record.kind == "rl" else [record.key]
            owner = digest(self.folder.root.identifier(), self.folder.name, *identity)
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
        self.log_training(manifest.training)
        logged = defaultdict(list)
        for each in sorted(self._runs(self._owner), key=lambda each: (_is_active(each), each.info.start_time)):
            logged[identity_of(each.data.tags.get("kind"), each.data.params)].append(each)
        pairs = []
        for run in runs_of(self.folder, manifest):
            alike = logged[identity_of(run.kind, run.params)]
            pairs.append((run, alike.pop() if alike else None))
        for left in filter(_is_active, (each for alike in logged.values() for each in alike)):
            self._supersede(left)
        for run, earlier in pairs:
            self._mirror(run, "\n\n".join(manifest.notes), earlier)


def _in_experiment(folder: SweepFolder, say: Say, write: Callable[[_Experiment], None]) -> LoggedExperiment:
    """Call `write` on the sweep's experiment. If another user of the server has that name, add the root's id to it."""
    unique_name = f"{folder.name} ({str(folder.root.identifier())[:8]})"
    with _as_tracking_error():
        with filelock.FileLock(folder.root.path / ".mlflow.lock"):  # Two sweeps must not both create the database.
            client = _client(folder.root, say)
        try:
            write(experiment := _Experiment.open(client, folder, folder.name))
        except Exception as error:
            if not (server() and _is_denied(error)):
                raise
            write(experiment := _Experiment.open(client, folder, unique_name))
            return LoggedExperiment(unique_name, experiment.id)
    return LoggedExperiment(folder.name, experiment.id)


def prepare(folder: SweepFolder, say: Say) -> None:
    """Import MLflow and create its tables, which takes seconds."""
    _in_experiment(folder, say, lambda _: None)


def log_training(folder: SweepFolder, records: Sequence[TrainingRecord], say: Say) -> None:
    """Log the new steps of each training run, so that its curves grow while it trains."""
    _in_experiment(folder, say, lambda experiment: experiment.log_training(records))


def log_sweep(folder: SweepFolder, say: Say) -> LoggedExperiment:
    """Make the experiment's active runs those of the stored sweep, by updating those that differ."""
    return _in_experiment(folder, say, _Experiment.log_sweep)
