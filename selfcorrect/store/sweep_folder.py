"""Reads and writes one sweep's folder: its manifest, tables, samples and report."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import polars as pl
from pydantic import BaseModel, TypeAdapter

from selfcorrect.analysis.estimates.intervals import Estimate
from selfcorrect.analysis.estimates.statistics import ALL
from selfcorrect.common.errors import InputError, StorageError
from selfcorrect.common.files import checksum, checksum_of, digest, slug, write_atomically
from selfcorrect.store import upgrade
from selfcorrect.store.answers import parquet_bytes
from selfcorrect.store.manifest import CellRecord, Manifest, Probe, SweepDtypes
from selfcorrect.store.root import DEFAULT_OUT, Root, check_version
from selfcorrect.store.tables import METRICS_SCHEMA, RESAMPLES_SCHEMA, SCORES_SCHEMA, estimates_in, metrics_csv
from selfcorrect.store.transaction import Transaction

T = TypeVar("T")
_PROBES, _RECORDS = TypeAdapter(list[Probe]), TypeAdapter(list[dict[str, Any]])
_TABLES = "manifest.json", "metrics.csv", "metrics.parquet", "resamples.parquet"
_REPORT = "report.html", "report.json", "verdicts.json", "conclusions.json", "comparisons.json"
_ROW_FOLDERS = "samples/*", "scores", "draws"


class RewrittenError(InputError):
    """Another command committed new results between our reading the manifest and reading one of its files."""


class DamagedFileError(InputError):
    """One of a sweep's files is missing or cannot be read."""

    def __init__(self, path: Path, advice: str) -> None:
        super().__init__(path, advice)
        self.path, self.advice = path, advice

    def __str__(self) -> str:
        return f"{self.path} is missing or damaged. {self.advice}"


class ReportRecord(BaseModel):
    """report.json, which records what the report, figures and verdicts were made from, and their checksums.

    `at_step` and `sharp_factor` are the values that the user last gave. They apply until the user gives others.
    """

    version: str = ""
    at_step: str | None = None
    sharp_factor: float | None = None
    lead: list[str] = []  # The conclusions that the report opens with.
    checksums: dict[str, str | None] = {}  # The keys are paths within the sweep's folder.


def read_consistently(read: Callable[[], T]) -> T:
    """Call `read`, and call it again if a running sweep commits new results meanwhile."""
    while True:
        with suppress(RewrittenError):
            return read()


@dataclass(frozen=True)
class SweepFolder:
    """The folder of one sweep.

    Writes are staged in `transaction`. This object sees them at once, and other readers only after the commit.
    """

    root: Root
    name: str

    @property
    def path(self) -> Path:
        return self.root.sweep(self.name)

    @cached_property
    def transaction(self) -> Transaction:
        return Transaction(self.path)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder against other commands. Whatever is not committed by the end is dropped."""
        with self.root.writing(self.name), self.transaction:
            yield

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        with suppress(OSError):
            return self.transaction.path_of(name).read_bytes()
        self.transaction.recover()  # Files are absent while a commit moves them.
        with suppress(OSError):
            return self.transaction.path_of(name).read_bytes()
        return None

    @property
    def manifest_path(self) -> Path:
        return self.path / "manifest.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def probes_path(self) -> Path:
        return self.path / "probes.json"

    @property
    def dtypes_path(self) -> Path:
        return self.path / "dtypes.json"

    @property
    def verdicts_path(self) -> Path:
        return self.path / "verdicts.json"

    @property
    def conclusions_path(self) -> Path:
        return self.path / "conclusions.json"

    @property
    def comparisons_path(self) -> Path:
        return self.path / "comparisons.json"

    @property
    def report_path(self) -> Path:
        return self.path / "report.html"

    @property
    def figures_path(self) -> Path:
        return self.path / "figures"

    def command(self, verb: str, *words: str, anywhere: bool = False) -> str:
        """Return a command about this sweep that works in the current folder or, with `anywhere`, in any folder."""
        is_default = not anywhere and self.root.path.resolve() == DEFAULT_OUT.resolve()
        out = [] if is_default else ["--out", str(self.root.path.resolve() if anywhere else self.root.path)]
        if verb == "compare" and any(word.startswith("-") for word in words):  # These are names, not options.
            return shlex.join(["selfcorrect", verb, self.name, *out, "--", *words])
        named = [*words, "--name", self.name] if verb == "run" else [self.name, *words]
        return shlex.join(["selfcorrect", verb, *named, *out])

    def damaged(self, path: Path) -> DamagedFileError:
        if path != self.manifest_path and self.is_imported:
            return DamagedFileError(path, "Import it again.")
        return DamagedFileError(path, "Run the sweep again: it is rebuilt from the stored answers.")

    def refuse_newer_format(self) -> None:
        """Raise InputError if a later release wrote the manifest, which must then not be overwritten."""
        with suppress(ValueError, KeyError, TypeError):
            check_version(json.loads(self.read("manifest.json") or b"")["format_version"], self.manifest_path)

    def refuse_to_overwrite(self, *, by_bundle: bool = False) -> None:
        """Raise InputError unless an import may replace this sweep.

        An import may replace only an earlier import, and only a bundle may replace a sweep that came in a bundle.
        """
        self.refuse_newer_format()
        if self.dtypes_path.exists() or (self.manifest_path.exists() and not self.is_imported):
            raise InputError(f"{self.name} is a sweep that was measured here, and would be lost. Give another --name.")
        if not by_bundle and self.is_imported and self.manifest().from_bundle:
            raise InputError(f"{self.name} came in a bundle, and would be lost. Give another --name.")

    def manifest(self) -> Manifest:
        self.root.identifier()  # Refuses a root in a newer format.
        self.transaction.recover()
        if (text := self.read("manifest.json")) is None:
            names = ", ".join(folder.name for folder in stored_sweeps(self.root)) or "none"
            raise InputError(f"there is no sweep {self.name} in {self.root.path}. It has: {names}. See --out.")
        try:
            content = json.loads(text)
            check_version(content["format_version"], self.manifest_path)
            return upgrade.upgraded_manifest(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.damaged(self.manifest_path) from error

    @property
    def is_imported(self) -> bool:
        with suppress(InputError):
            manifest = self.manifest()
            return bool(manifest.imported or manifest.from_bundle)
        return False

    def dtypes(self) -> SweepDtypes | None:
        """Return the sweep's dtypes from its manifest or, if that cannot be read, from dtypes.json."""
        with suppress(InputError):
            return self.manifest().settings.dtypes
        with suppress(OSError, ValueError):
            return SweepDtypes.model_validate_json(self.dtypes_path.read_bytes())
        return None

    def write_dtypes(self, dtypes: SweepDtypes) -> None:
        write_atomically(self.dtypes_path, dtypes.model_dump_json().encode())

    def checksum(self, name: str) -> str | None:
        return checksum_of(self.transaction.path_of(name))

    def is_intact(self, name: str, checksums: Mapping[str, str | None]) -> bool:
        """Return whether a file has its recorded checksum. In Parquet, a changed byte can read as another number."""
        return name not in checksums or checksums[name] == self.checksum(name)

    def _parquet(self, name: str, manifest: Manifest) -> bytes:
        """Return a Parquet file's content, after checking that it is the one that the manifest describes."""
        content = self.read(name) or b""
        with suppress(OSError, pl.exceptions.PolarsError):
            if name in manifest.checksums:
                if manifest.checksums[name] == checksum(content):
                    return content
            elif upgrade.matches_without_checksum(content, manifest, is_main_table=name in _TABLES):
                return content
        if self.manifest().checksums != manifest.checksums:
            raise RewrittenError(f"{self.path} has changed since these results were read. Open them again.")
        raise self.damaged(self.path / name)

    def _table(self, name: str, schema: pl.Schema, manifest: Manifest) -> pl.DataFrame:
        try:
            return upgrade.upgraded_table(pl.read_parquet(self._parquet(name, manifest)), schema)
        except (OSError, pl.exceptions.PolarsError) as error:
            raise self.damaged(self.path / name) from error

    def metrics(self, manifest: Manifest | None = None) -> pl.DataFrame:
        """Return the metrics as they were stored.

        They come from Parquet, since a spreadsheet may have rounded the CSV.
        """
        return self._table("metrics.parquet", METRICS_SCHEMA, manifest or self.manifest())

    def metrics_for_analysis(self, manifest: Manifest) -> pl.DataFrame:
        """Return the metrics with intervals that can be fitted: each has a width, and lies within its range."""
        return upgrade.upgraded_intervals(self.metrics(manifest), manifest)

    def resample_rows(self, manifest: Manifest) -> pl.DataFrame:
        return self._table("resamples.parquet", RESAMPLES_SCHEMA, manifest)

    def resamples(self, manifest: Manifest) -> dict[tuple[str, ...], Estimate]:
        rows = self.resample_rows(manifest).filter(slice=ALL)
        return estimates_in(rows, "model", "task", "condition", "metric")

    def samples(self, cell: CellRecord, manifest: Manifest) -> pl.LazyFrame | None:
        return None if cell.samples is None else pl.scan_parquet(BytesIO(self._parquet(cell.samples, manifest)))

    def samples_on_disk(self, manifest: Manifest) -> Iterator[pl.LazyFrame]:
        """Check every cell's samples, and yield them as lazy frames that stay on disk until they are collected."""
        for name in (cell.samples for cell in manifest.cells if cell.samples):
            self._parquet(name, manifest)
            yield pl.scan_parquet(self.path / name, glob=False)

    def scores(self, model: str, manifest: Manifest) -> pl.DataFrame | None:
        """Return a model's scores per item, or None if none are stored."""
        name = self.scores_name(model)
        return pl.read_parquet(self._parquet(name, manifest)) if manifest.checksums.get(name) else None

    def all_scores(self, manifest: Manifest) -> pl.DataFrame:
        """Return the scores per item of every model."""
        stored = (self.scores(model.name, manifest) for model in manifest.models)
        frames = [scores.lazy() for scores in stored if scores is not None]
        frames = frames or upgrade.scores_from_samples(manifest, lambda cell: self.samples(cell, manifest))
        return pl.concat([SCORES_SCHEMA.to_frame().lazy(), *frames], how="diagonal_relaxed").collect()

    def probes(self) -> list[Probe]:
        try:
            return _PROBES.validate_json(self.probes_path.read_bytes()) if self.probes_path.is_file() else []
        except ValueError as error:
            raise InputError(f"{self.probes_path} is not a JSON list of objects with a name. Repair it.") from error

    def probed_steps(self) -> list[int]:
        """Return the training steps that were added as probes. Such a step is measured in every training run."""
        return [
            probe.step for probe in self.probes() if probe.step and probe == Probe.at_step(probe.step, probe.automatic)
        ]

    def write_probes(self, probes: list[Probe]) -> None:
        write_atomically(self.probes_path, _PROBES.dump_json(probes, indent=1))

    def verdicts(self) -> list[dict[str, Any]]:
        try:
            return _RECORDS.validate_json(self.read("verdicts.json") or b"")
        except ValueError as error:
            raise self.damaged(self.verdicts_path) from error

    def conclusions(self) -> list[dict[str, Any]]:
        """Return the records of conclusions.json, or none if that file has not been written."""
        try:
            return _RECORDS.validate_json(self.read("conclusions.json") or b"[]")
        except ValueError as error:
            raise self.damaged(self.conclusions_path) from error

    @property
    def has_report(self) -> bool:
        return any((self.path / name).exists() for name in _REPORT)

    @property
    def report_record(self) -> ReportRecord:
        """The contents of report.json. If it is missing or damaged they are empty, so the report is made again."""
        try:
            return ReportRecord.model_validate_json(self.read("report.json") or b"")
        except ValueError:
            return ReportRecord()

    def write_report_record(self, record: ReportRecord) -> None:
        self.transaction.write("report.json", record.model_dump_json(indent=1).encode())

    def _keep_if_changed(self, name: str, as_written: str | None) -> None:
        """Copy a file that is about to be replaced into replaced/, unless it is as selfcorrect wrote it."""
        if name not in self.transaction.written and (content := self.read(name)) and checksum(content) != as_written:
            path = PurePosixPath(name)
            self.transaction.write(f"replaced/{path.stem[:100]}-{checksum(content)[:8]}{path.suffix}", content)

    def write_report_files(self, files: Mapping[str, bytes]) -> None:
        """Stage a new report, and remove all files of the old one, so that no stale figure stays.

        Files that the user added are kept.
        """
        earlier = self.report_record.checksums
        figures = (f"figures/{path.name}" for path in self.figures_path.glob("*"))
        for name in earlier.keys() & {*_REPORT, *figures}:
            self._keep_if_changed(name, earlier[name])
            self.transaction.remove(name)
        for name, content in files.items():
            self.transaction.write(name, content)

    def write(self, manifest: Manifest, metrics: pl.DataFrame, resamples: pl.DataFrame) -> None:
        """Stage the tables and the manifest, and remove the samples, scores and draws that it no longer lists."""
        try:
            earlier = self.manifest()
        except InputError:  # Without a manifest, these files may be the user's.
            earlier = None
            for name in (*_TABLES, *_REPORT):
                self._keep_if_changed(name, None)
        if earlier and earlier.csv_checksum:
            self._keep_if_changed("metrics.csv", earlier.csv_checksum)
        for name, table in (("resamples.parquet", resamples), ("metrics.parquet", metrics)):
            self.transaction.write(name, parquet_bytes(table, {"version": digest(manifest.evaluations)}))
            manifest.checksums[name] = self.checksum(name)
        self.transaction.write("metrics.csv", metrics_csv(metrics).encode())
        manifest.csv_checksum = self.checksum("metrics.csv")
        self.transaction.write("manifest.json", manifest.model_dump_json(indent=1).encode())
        for name in self._row_files(earlier) - manifest.checksums.keys():
            self.transaction.remove(name)

    def _row_files(self, manifest: Manifest | None) -> set[str]:
        """Return the files of samples, scores and draws that selfcorrect wrote.

        Without a manifest, they are recognised by their names.
        """
        patterns = [f"{folder}/*_{'[0-9a-f]' * 8}.parquet" for folder in _ROW_FOLDERS]
        names = {path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)}
        if manifest:
            names &= {*manifest.checksums, *(cell.samples for cell in manifest.cells)}
        return names | {name for name in self.transaction.written if any(map(PurePosixPath(name).match, patterns))}

    def write_samples(self, cell: CellRecord, version: str, samples: pl.DataFrame) -> str:
        """Stage a cell's samples, and return the file's path within the folder."""
        name = f"samples/{slug(cell.model)}/{slug(f'{cell.task} {cell.condition}')}.parquet"
        self.transaction.write(name, parquet_bytes(samples, {"version": version}))
        return name

    @staticmethod
    def scores_name(model: str) -> str:
        return f"scores/{slug(model)}.parquet"

    def write_scores(self, model: str, scores: pl.DataFrame) -> str:
        name = self.scores_name(model)
        self.transaction.write(name, parquet_bytes(scores))
        return name

    @staticmethod
    def draws_name(model: str) -> str:
        return f"draws/{slug(model)}.parquet"

    def write_draws(self, model: str, draws: pl.DataFrame) -> str:
        """Stage the bootstrap draws that only comparisons need, which would bloat the table that all commands read."""
        name = self.draws_name(model)
        self.transaction.write(name, parquet_bytes(draws))
        return name

    def draws(self, model: str, manifest: Manifest) -> pl.DataFrame | None:
        """Return the bootstrap draws that only comparisons need, or None if none are stored."""
        name = self.draws_name(model)
        if not manifest.checksums.get(name):
            return None
        return self._table(name, RESAMPLES_SCHEMA, manifest)


def stored_sweeps(root: Root) -> list[SweepFolder]:
    """Return the sweeps under a root, after completing any write that was interrupted."""
    for path in (*root.path.glob("[!_.]*/"), *root.path.glob("_earlier/*/*/")):
        with suppress(OSError, StorageError):  # Another user's folder may be closed to this one.
            Transaction(path).recover()
    return [SweepFolder(root, path.parent.name) for path in sorted(root.path.glob("[!_.]*/manifest.json"))]
