"""Maintains a root's MLflow database where MLflow has no call for it. All SQL on MLflow's tables is here."""

import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from selfcorrect.store.root import Root


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=30)) as database, database:
        yield database


def is_usable(path: Path) -> bool:
    """Return whether the database is undamaged and complete. MLflow creates its default experiment last."""
    if not path.is_file():
        return False
    try:
        with _transaction(path) as database:
            is_intact = database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
            return is_intact and database.execute("SELECT 1 FROM experiments").fetchone() is not None
    except sqlite3.DatabaseError as error:
        # A locked or unreadable database is not a damaged one.
        if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise
        return False


def set_aside(path: Path) -> Path | None:
    """Rename a damaged database, which may hold runs that someone added, and return its new path.

    Its journal is moved too, or SQLite would replay that into the next database. An empty file is not kept.
    """
    kept = path.with_name(f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    if not path.is_file() or path.stat().st_size == 0:
        return None
    for ending in ("", "-journal", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            path.with_name(path.name + ending).rename(kept.with_name(kept.name + ending))
    return kept


def follow_move(root: Root) -> None:
    """Update the artifacts' paths after the root has moved, since MLflow stores them as absolute paths."""
    with _transaction(root.database) as database:
        experiments = database.execute("SELECT experiment_id, name, artifact_location FROM experiments").fetchall()
        for number, name, old in experiments:
            # Another root may log to this database too, and its artifacts are not here.
            here = root.artifacts.resolve() / name
            if here.parent == root.artifacts.resolve() and here.is_dir() and old != here.as_uri():
                for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                    update = f"UPDATE {table} SET {column} = replace({column}, ?, ?) WHERE experiment_id = ?"
                    database.execute(update, (old, here.as_uri(), number))


def clear_run(root: Root, run_id: str, params: Iterable[str], metrics: Collection[str], until: int) -> None:
    """Delete some parameters and metrics, and all metrics stamped up to `until`. MLflow's client can only add them."""
    with _transaction(root.database) as database:
        for table, keys in ("params", params), ("metrics", metrics), ("latest_metrics", metrics):
            database.executemany(f"DELETE FROM {table} WHERE run_uuid = ? AND key = ?", [(run_id, key) for key in keys])
        for table in "metrics", "latest_metrics":
            database.execute(f"DELETE FROM {table} WHERE run_uuid = ? AND timestamp <= ?", (run_id, until))
