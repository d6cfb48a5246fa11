"""Says where MLflow's runs are kept, and how to open its UI on them. It does not import MLflow."""

import os
import re
import shlex
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from selfcorrect.store.mlflow.database import follow_move
from selfcorrect.store.root import DEFAULT_OUT, Root

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def server() -> str | None:
    """Return the address of the user's tracking server, or None if runs go to the root's own database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


def link_database(root: Root, beside: Path) -> None:
    """Link ./mlflow.db to the default root's database, since a bare `mlflow ui` opens only that file."""
    if server() is None and root.path.resolve() == (beside / DEFAULT_OUT).resolve():
        with suppress(OSError):  # If there is one already, it is the user's.
            (beside / "mlflow.db").symlink_to(DEFAULT_OUT / root.database.name)


def serve(root: Root, port: int) -> NoReturn:
    """Replace this process with MLflow's UI, on loopback, with one worker and no telemetry."""
    with suppress(sqlite3.Error):  # A read-only copy still shows its runs.
        follow_move(root)
    options = ["--backend-store-uri", root.database_uri, "--host", "127.0.0.1", "--port", str(port)]
    options += ["--artifacts-destination", str(root.artifacts.resolve()), "--workers", "1"]
    environment = os.environ | OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], environment)


class LoggedExperiment(NamedTuple):
    """The MLflow experiment that a sweep was logged to."""

    name: str
    id: str


def _start_command(root: Root, beside: Path) -> str:
    if (beside / "mlflow.db").resolve() == root.database.resolve():
        return "mlflow ui" if beside == Path.cwd() else f"mlflow ui, in {beside}"
    return f"mlflow ui --backend-store-uri {shlex.quote(root.database_uri)}"


def how_to_view(root: Root, beside: Path, experiment: LoggedExperiment) -> str:
    """Return the command and link that show an experiment. The link skips the UI's default page for traces."""
    page, address = f"#/experiments/{experiment.id}/runs?workflowType=machine_learning", server()
    if address and address.startswith(("http://", "https://")):
        return f"{without_password(address).rstrip('/')}/{page} (experiment {experiment.name})"
    start = (
        f"mlflow ui --backend-store-uri {shlex.quote(without_password(address))}"
        if address
        else _start_command(root, beside)
    )
    return f"{start} (experiment {experiment.name}), and then open\n         http://127.0.0.1:5000/{page}"
