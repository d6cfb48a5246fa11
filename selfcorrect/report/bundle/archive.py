"""Writes and imports bundles. A bundle is one zip file with a sweep's samples, tables and comparisons."""

import errno
import json
import re
import shlex
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from selfcorrect.common.errors import InputError, StorageError, describe
from selfcorrect.common.formatting import joined_by_and, short_bytes
from selfcorrect.common.limits import MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES, MAX_BUNDLE_TABLE_BYTES, MAX_BUNDLE_TABLE_ROWS
from selfcorrect.report.bundle.privacy import Redactor
from selfcorrect.report.bundle.sources import SOURCE, commands, source_files
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.comparisons import Comparison, stored_comparisons, write_comparisons
from selfcorrect.store.manifest import Manifest, Usage
from selfcorrect.store.root import Root
from selfcorrect.store.sweep_folder import DamagedFileError, ReportRecord, SweepFolder, stored_sweeps
from selfcorrect.store.transaction import Transaction

_RESULTS = "results"
_NAMING_COLUMNS = "model", "family"
_AS_SENT = "This comparison came in the bundle, as its sender made it. Any sweep that it names is the sender's."
# The fields of a manifest that a rerun or a new export changes although the results are the same.
_IGNORED_IN_COMPARING = {"updated", "evaluations", "checksums", "csv_checksum", *(each.name for each in fields(Usage))}
_PLAIN_ENTRY = re.compile(r"(?!\.\.?(?:/|$))[^/\\:\x00]{1,200}(?:/(?!\.\.?(?:/|$))[^/\\:\x00]{1,200})*/?")


def _copy(results: FittedSweep, target: SweepFolder, manifest: Manifest, redactor: Redactor) -> None:
    """Stage a copy of the tables in `target`. Each file is parsed and rewritten, under a name that we choose."""
    source, stored, files = results.folder, results.manifest, []

    def renamed(table: pl.DataFrame) -> pl.DataFrame:
        names = (each for each in _NAMING_COLUMNS if each in table)
        return table.with_columns(
            pl.col(each).replace({old: redactor.text(old) for old in table[each].drop_nulls().unique()})
            for each in names
        )

    manifest.name, manifest.sweep_file, manifest.from_bundle = target.name, None, True
    manifest.candidates, manifest.known_siblings, manifest.source_files = [], [], {}
    for before, cell in zip(stored.cells, manifest.cells, strict=True):
        if (samples := source.samples(before, stored)) is not None:
            cell.samples = target.write_samples(cell, "bundle", renamed(samples.collect()))
            files.append(cell.samples)
    for before_model, model in zip(stored.models, manifest.models, strict=True):
        if (scores := source.scores(before_model.name, stored)) is not None:
            files.append(target.write_scores(model.name, renamed(scores)))
        if (draws := source.draws(before_model.name, stored)) is not None:
            files.append(target.write_draws(model.name, renamed(draws)))
    manifest.checksums = {name: target.checksum(name) for name in files}
    target.write(manifest, renamed(source.metrics(stored)), renamed(source.resample_rows(stored)))


def _as_bundled(comparison: Comparison, redactor: Redactor) -> Comparison:
    """Return a comparison that is frozen with all its rows, since the receiver may lack the sweeps that it names."""
    rows = [row | {side: redactor.note(row[side]) for side in "ab"} for row in comparison.frame.to_dicts()]
    names = {side: redactor.note(getattr(comparison, side)) for side in "ab"}
    notes = list(dict.fromkeys([*map(redactor.note, comparison.notes), _AS_SENT]))
    texts = {"summary": redactor.note(comparison.summary), "notes": notes}
    return comparison.model_copy(update=names | texts | {"rows": rows, "is_bundled": True, "is_current": False})


def _verdict_options(results: FittedSweep) -> ReportRecord:
    return ReportRecord(at_step=results.asked_step, sharp_factor=results.asked_factor)


def _readme(name: str, repeating: Sequence[Sequence[str]]) -> str:
    how = "It has no command that repeats the sweep. The manifest has the settings."
    if repeating:
        lines = "\n".join(f"    {shlex.join(words)}" for words in repeating)
        how = (
            f"To measure it again, unpack this file, read any code in {SOURCE}/, and run:\n\n{lines}\n\n"
            "Put your own paths in place of the sender's. Without --data, the benchmarks are downloaded."
        )
    return (
        f"The selfcorrect sweep {name}.\n\nTo read it, with no model: selfcorrect import THIS_FILE.zip\n\n"
        f"{how}\n\n{_RESULTS}/manifest.json has each model's commit and file hashes, and the libraries' versions.\n"
        f"{_RESULTS}/samples/, if it is there, has the prompts and answers, under the licences of their data sets.\n"
    )


def _public_copy(results: FittedSweep, scratch: Path) -> SweepFolder:
    """Write the sweep into `scratch`, without the paths, addresses and errors that must stay on this machine."""
    asked = [each for each in results.comparisons if each.is_asked]
    compared = {source.sweep for each in asked if not each.is_bundled for source in each.sources}
    manifests = [results.manifest]
    for other in stored_sweeps(results.folder.root):
        with suppress(InputError):
            if other.name in compared:
                manifests.append(other.manifest())
    redactor, copy = Redactor(manifests), SweepFolder(Root(scratch), results.folder.name)
    with copy.transaction:
        _copy(results, copy, redactor.manifest(results.manifest), redactor)
        write_comparisons(copy, [_as_bundled(each, redactor) for each in asked])
        copy.write_report_record(_verdict_options(results))
        copy.transaction.commit()
    return copy


def _entries(path: Path) -> Mapping[str, tuple[int, int]] | None:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as bundle:
        return {each.filename: (each.file_size, each.CRC) for each in bundle.infolist()}
    return None


def write_bundle(folder: SweepFolder, path: Path, *, with_source: bool = False, replace: bool = False) -> None:
    """Write a sweep's bundle to `path`. A file with other contents is overwritten only with `replace`."""
    results = FittedSweep.read(folder)
    sources = source_files(results.manifest) if with_source else {}
    readme = _readme(folder.name, list(commands(folder, results.manifest)) if with_source else [])
    with Transaction(path.parent) as transaction:
        copy = _public_copy(results, transaction.scratch())
        with transaction.open(path.name) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle:
            for name, content in {"README.txt": readme.encode(), **sources}.items():
                bundle.writestr(name, content)
            for each in sorted(each for each in copy.path.rglob("*") if each.is_file()):
                packing = zipfile.ZIP_STORED if each.suffix == ".parquet" else None
                bundle.write(each, f"{_RESULTS}/{each.relative_to(copy.path).as_posix()}", packing)
        if path.exists() and not replace and _entries(path) != _entries(transaction.path_of(path.name)):
            raise InputError(f"{path} exists, with other contents. Give another --bundle, or --replace.")
        transaction.commit()


def _check_entries(bundle: zipfile.ZipFile, room: int) -> None:
    """Refuse a zip file that is too large or has unsafe paths. zipfile never reads past an entry's stated size."""
    entries = bundle.infolist()
    if len(entries) > MAX_BUNDLE_FILES:
        raise InputError(f"it has {len(entries):,} entries, and the limit is {MAX_BUNDLE_FILES:,}.")
    if stray := next((each for each in entries if not _PLAIN_ENTRY.fullmatch(each.filename)), None):
        raise InputError(f"its entry {stray.filename[:80]!r} would leave the folder.")
    if large := next((each for each in entries if each.file_size > _most_bytes(each.filename)), None):
        raise InputError(
            f"its entry {large.filename[:80]!r} passes the limit of {short_bytes(_most_bytes(large.filename))}."
        )
    if (size := sum(each.file_size for each in entries)) > MAX_BUNDLE_BYTES:
        raise InputError(f"it unpacks to {short_bytes(size)}, and the limit is {short_bytes(MAX_BUNDLE_BYTES)}.")
    if 2 * size > room:
        raise InputError(f"it needs {short_bytes(2 * size)} of disk, and {short_bytes(room)} are free.")


def _most_bytes(name: str) -> int:
    return MAX_BUNDLE_TABLE_BYTES // (10 if name.endswith(".json") else 1)


def _check_contents(source: SweepFolder) -> None:
    """Refuse tables that would unpack to too much memory, and a manifest that names files outside the bundle."""
    files = {each.relative_to(source.path).as_posix(): each for each in source.path.rglob("*.parquet")}
    for name, file in files.items():
        about = pq.read_metadata(file)
        size = sum(about.row_group(number).total_byte_size for number in range(about.num_row_groups))
        if size > MAX_BUNDLE_TABLE_BYTES or about.num_rows > MAX_BUNDLE_TABLE_ROWS:
            raise InputError(
                f"its table {name} passes the limit of {short_bytes(MAX_BUNDLE_TABLE_BYTES)} or "
                f"{MAX_BUNDLE_TABLE_ROWS:,} rows."
            )
    manifest = source.manifest()
    if stray := {*manifest.checksums, *(cell.samples for cell in manifest.cells if cell.samples)} - files.keys():
        raise InputError(f"its manifest names {min(stray)[:80]!r}, which is not in it.")


def name_in(path: Path) -> str:
    """Return the name of the sweep in a bundle."""
    with (
        suppress(OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, RuntimeError),
        zipfile.ZipFile(path) as bundle,
    ):
        if (entry := bundle.getinfo(f"{_RESULTS}/manifest.json")).file_size <= _most_bytes(entry.filename):
            return str(json.loads(bundle.read(entry))["name"])
    raise InputError(f"{path} is damaged, or is not a bundle that `selfcorrect export --bundle` wrote.")


def _refuse_other_results(folder: SweepFolder, arrived: Manifest) -> None:
    """Raise InputError if the staged sweep would replace different results.

    Importing the same results again is allowed, since it loses nothing and repairs damaged files.
    """
    stored = SweepFolder(folder.root, folder.name)
    if not stored.manifest_path.exists():
        return
    manifest = stored.manifest()
    here, there = manifest.model_dump(exclude=_IGNORED_IN_COMPARING), arrived.model_dump(exclude=_IGNORED_IN_COMPARING)
    different = [name for name in here if here[name] != there[name]]
    # The versions in the two main tables change with the code, so their numbers are compared through metrics.csv.
    rows = [{name: value for name, value in each.checksums.items() if "/" in name} for each in (manifest, arrived)]
    if rows[0] != rows[1] or manifest.csv_checksum not in (None, arrived.csv_checksum):
        different.insert(0, "results")
    if different:
        raise InputError(
            f"{folder.name} is another sweep, and would be lost. The two differ in their {joined_by_and(different)}. "
            f"Give another --name, or delete {folder.path}."
        )


def import_bundle(path: Path, folder: SweepFolder) -> None:
    """Stage a bundle's sweep. The caller holds the folder, and commits it with its report.

    Only tables and JSON are read, and any source stays in the bundle.
    """
    folder.refuse_to_overwrite(by_bundle=True)
    source, unchanged = SweepFolder(Root(folder.transaction.scratch()), _RESULTS), Redactor([])
    try:
        with zipfile.ZipFile(path) as bundle:
            _check_entries(bundle, shutil.disk_usage(source.root.path).free)
            wanted = (name for name in bundle.namelist() if name.startswith(f"{_RESULTS}/") and "/." not in name)
            bundle.extractall(source.root.path, wanted)
        _check_contents(source)
        # A comparison that came without its rows is computed here, where it cannot refer to the receiver's sweeps.
        results = FittedSweep.read(source)
        bundled = [_as_bundled(each, unchanged) for each in results.comparisons if each.is_asked]
        manifest = results.manifest.model_copy(deep=True)
        _copy(results, folder, manifest, unchanged)
    except DamagedFileError as error:
        name = error.path.relative_to(source.path)
        raise InputError(f"{path} is refused: {name} is missing or damaged. Ask its sender for a new one.") from error
    except InputError as error:
        reason = str(error).replace(f"{source.path}/", "")
        raise InputError(f"{path} is refused: {reason}") from error
    except (
        OSError,
        zipfile.BadZipFile,
        zlib.error,
        RuntimeError,
        TypeError,
        pa.ArrowException,
        pl.exceptions.PolarsError,
    ) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"cannot write in {folder.path}: {error.strerror}") from error
        raise InputError(f"{path} is damaged ({describe(error, 160)}).") from error
    _refuse_other_results(folder, manifest)
    kept = [each for each in stored_comparisons(folder) if each.is_asked and each not in bundled]
    write_comparisons(folder, [*bundled, *kept])
    if not folder.has_report:
        folder.write_report_record(_verdict_options(results))
