"""_earlier/: copies of sweeps as they were before a rerun took something out of their tables."""

import os
import shutil
from contextlib import suppress

from selfcorrect.errors import StorageError
from selfcorrect.files import digest
from selfcorrect.store.manifest import Manifest
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import SweepFolder


def earlier_folder(folder: SweepFolder, manifest: Manifest) -> SweepFolder:
    """Each copy has a results root of its own, so that every command can read it with --out."""
    return SweepFolder(Root(folder.root.path / "_earlier" / digest(manifest.evaluations)[:8]), folder.name)


def _link_or_copy(source: str, target: str) -> None:
    """Parquet files are large, and are only ever replaced whole, so a second name for one is as good as a copy."""
    if source.endswith(".parquet"):
        with suppress(OSError):  # Some file systems have no links.
            os.link(source, target)
            return
    shutil.copy2(source, target)


def keep_tables(folder: SweepFolder, earlier: SweepFolder) -> None:
    """The copy gets its name only once it is whole. The same tables are kept only once."""
    if earlier.path.exists():
        return
    partial = earlier.path.with_name(f".{earlier.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        rebuilt = shutil.ignore_patterns(".*", "paper", folder.figures_path.name, folder.report_path.name)
        shutil.copytree(folder.path, partial, ignore=rebuilt, copy_function=_link_or_copy)
        partial.rename(earlier.path)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(f"cannot keep a copy of the earlier tables in {earlier.path}: {error}") from error
