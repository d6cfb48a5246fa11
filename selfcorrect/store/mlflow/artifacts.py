"""Copies a sweep's files into its MLflow run as artifacts, without touching files that others attached."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from selfcorrect.store.mlflow.viewing import server
from selfcorrect.store.sweep_folder import SweepFolder

_MAX_FOLDER_BYTES = 100_000_000
# These name the other files, so they are copied first and removed last.
_INDEX_FILES = "manifest.json", "report.json"


def _repository(run: Any, folder: SweepFolder) -> Any:
    """Return a run's artifact repository. MLflow's client caches its location, which is wrong once the root moves."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    tracking = server() or folder.root.database_uri
    return get_artifact_repository(
        add_databricks_profile_info_to_artifact_uri(run.info.artifact_uri, tracking), tracking
    )


def has_copies(run: Any, folder: SweepFolder) -> bool:
    return folder.report_path.name in [each.path for each in _repository(run, folder).list_artifacts()]


def log_copies(run: Any, folder: SweepFolder) -> None:
    repository = _repository(run, folder)
    for path in sorted(folder.path.glob("[!.]*"), key=lambda path: path.name not in _INDEX_FILES):
        if path.is_file():
            repository.log_artifact(str(path))
        elif sum(each.stat().st_size for each in path.rglob("*")) <= _MAX_FOLDER_BYTES:
            repository.log_artifacts(str(path), path.name)


def _files(repository: Any, entry: Any) -> Iterator[str]:
    if entry.is_dir:
        yield from (name for each in repository.list_artifacts(entry.path) for name in _files(repository, each))
    else:
        yield entry.path


def _listed(repository: Any, name: str) -> list[str]:
    """Return the files that a logged manifest.json or report.json lists, under its checksums or its cells."""
    with tempfile.TemporaryDirectory() as scratch, suppress(ValueError, TypeError, AttributeError):
        record = json.loads(Path(repository.download_artifacts(name, scratch)).read_bytes())
        return [*record.get("checksums", ()), *(cell.get("samples") for cell in record.get("cells", ()))]
    return []


def remove_copies(run: Any, folder: SweepFolder) -> None:
    """Remove the artifacts that selfcorrect logged, as far as the store allows it."""
    with suppress(Exception):  # Some stores cannot delete, and some accounts may not.
        repository = _repository(run, folder)
        entries = sorted(repository.list_artifacts(), key=lambda entry: entry.path in _INDEX_FILES)
        listed = {name for entry in entries if entry.path in _INDEX_FILES for name in _listed(repository, entry.path)}
        for entry in entries:
            files = list(_files(repository, entry))
            copies = [name for name in files if name in listed or (folder.path / name).is_file()]
            for name in [entry.path] if copies == files else copies:
                repository.delete_artifacts(name)
