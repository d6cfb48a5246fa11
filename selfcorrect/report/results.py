"""The Python interface to a stored sweep, as polars frames. Its imports are lazy, so that it loads quickly."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from selfcorrect.common.errors import SelfcorrectError

if TYPE_CHECKING:
    import polars as pl

    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.store.sweep_folder import SweepFolder


def _joined(frames: list["pl.LazyFrame"]) -> "pl.LazyFrame":
    import polars as pl

    return pl.concat(frames, how="diagonal_relaxed") if frames else pl.LazyFrame()


class Results:
    """A sweep's results as polars data frames. `Sweep.run` and `load_results` return one.

    Attributes:
        name: The sweep's name.
        path: Its folder.
        report: The path of its HTML page.
        metrics: The rows of metrics.csv.
        notes: Warnings and remarks that bear on these numbers.
    """

    def __init__(self, fitted: "FittedSweep") -> None:
        self._fitted, self._folder, self._manifest = fitted, fitted.folder, fitted.manifest
        self.name: str = self._folder.name
        self.path: Path = self._folder.path
        self.report: Path = self._folder.report_path
        self.metrics: pl.DataFrame = self._folder.metrics(self._manifest)
        self.notes: list[str] = [*self._manifest.notes]

    def __repr__(self) -> str:
        cells = self._manifest.cells
        done = sum(cell.status == "done" for cell in cells)
        return f"<Results of {self.name}: {done} of {len(cells)} cells done, in {self.path}>"

    @cached_property
    def conclusions(self) -> "pl.DataFrame":
        """What each model does on each task under each condition, with the fields of conclusions.json."""
        from selfcorrect.report.conclusions import conclusion_frame

        return conclusion_frame(self._fitted)

    @cached_property
    def verdicts(self) -> "pl.DataFrame":
        """A row for each curve, with the fields of verdicts.json."""
        from selfcorrect.report.verdicts import verdict_frame

        return verdict_frame(self._fitted.records())

    @cached_property
    def comparisons(self) -> "pl.DataFrame":
        """The report's comparisons: each arm against the control or else the first, and any that a user asked for."""
        import polars as pl

        from selfcorrect.store.comparisons import SCHEMA

        return pl.concat([SCHEMA.to_frame(), *(each.frame for each in self._fitted.comparisons)])

    def compare(self, a: str, b: str) -> "pl.DataFrame":
        """Return the rows of `selfcorrect compare NAME A B --json`, with a column `notes`. Nothing is stored."""
        import polars as pl

        from selfcorrect.report.comparisons.compare import compare
        from selfcorrect.report.comparisons.sides import StoredSweep

        comparison = compare(StoredSweep(self._folder, self._manifest), a, b)
        return comparison.frame.with_columns(notes=pl.lit(comparison.notes, pl.List(pl.String)))

    @cached_property
    def samples(self) -> "pl.DataFrame":
        """A row for each request. `load_samples` gives them lazily, for a grid that is too large for memory."""
        frames = (self._folder.samples(cell, self._manifest) for cell in self._manifest.cells)
        return _joined([each for each in frames if each is not None]).collect()

    @cached_property
    def scores(self) -> "pl.DataFrame":
        """Each item's `value` of each metric that is a mean over items, and its `weight` in that mean."""
        return self._folder.all_scores(self._manifest)


class CellsFailedError(SelfcorrectError):
    """Some cells of a sweep failed. `results` holds the other cells, and is None after a dry run."""

    def __init__(self, message: str, results: Results | None = None) -> None:
        super().__init__(message)
        self.results = results


def _folder(name: str, out: str | os.PathLike[str]) -> "SweepFolder":
    from selfcorrect.store.root import Root
    from selfcorrect.store.sweep_folder import SweepFolder

    return SweepFolder(Root(Path(out).absolute()), name)


def load_results(name: str, out: str | os.PathLike[str] = "mlruns") -> Results:
    """Open a stored sweep. Raises InputError if it is missing or damaged."""
    from selfcorrect.report.fitted import FittedSweep
    from selfcorrect.store.sweep_folder import read_consistently

    return read_consistently(lambda: Results(FittedSweep.read(_folder(name, out))))


def load_metrics(name: str, out: str | os.PathLike[str] = "mlruns") -> "pl.DataFrame":
    """Return the rows of the sweep's metrics.csv, typed. Raises InputError if it is missing or damaged."""
    from selfcorrect.store.sweep_folder import read_consistently

    return read_consistently(_folder(name, out).metrics)


def load_samples(name: str, out: str | os.PathLike[str] = "mlruns") -> "pl.LazyFrame":
    """Return a row for each request of each finished cell. There may be millions, so filter before `collect()`."""
    from selfcorrect.store.sweep_folder import read_consistently

    folder = _folder(name, out)
    return read_consistently(lambda: _joined(list(folder.samples_on_disk(folder.manifest()))))
