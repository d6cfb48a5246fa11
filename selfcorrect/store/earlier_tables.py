"""Keeps a copy of a sweep's tables before a rerun takes something out of them."""

from selfcorrect.common.files import digest
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.transaction import Transaction


def earlier_folder(folder: SweepFolder, manifest: Manifest) -> SweepFolder:
    """Return the place under _earlier/ for a copy of this sweep, made before a rerun drops some of its rows.

    Each copy has a results root of its own, so that every command can read it with --out.
    """
    return SweepFolder(Root(folder.root.path / "_earlier" / digest(manifest.evaluations)[:8]), folder.name)


def keep_tables(folder: SweepFolder, earlier: SweepFolder) -> None:
    """Copy a sweep's files, without those that `selfcorrect report` and `export` make again."""
    with Transaction(earlier.path) as copy:
        if earlier.manifest_path.exists():
            return
        rebuilt = "paper", folder.figures_path.name, folder.report_path.name
        for path in folder.path.rglob("*"):
            name = path.relative_to(folder.path)
            if path.is_file() and name.parts[0] not in rebuilt and not name.parts[0].startswith("."):
                # Parquet files are large, and are only ever replaced whole, so a link is as good as a copy.
                copy.copy(name.as_posix(), path, may_link=path.suffix == ".parquet")
        copy.commit()
