"""Draws a sweep's figures as PDF, SVG and PNG, and writes each figure's numbers as CSV."""

import base64
import io
import re
import warnings
from dataclasses import dataclass
from typing import Any

import matplotlib
import polars as pl
from matplotlib.axes import Axes

from selfcorrect.common.files import slug
from selfcorrect.report.figures.drawing import STYLE, Chart, Datum
from selfcorrect.report.figures.fonts import fonts_for
from selfcorrect.report.figures.interactive import interactive
from selfcorrect.report.figures.overview import overview_charts
from selfcorrect.report.figures.standard import charts
from selfcorrect.report.figures.training import training_charts
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.store.tables import metrics_csv

TRAINING, OVERVIEW = "_training", "_overview"
# Without dates, the same figure gives the same bytes.
_OPTIONS: dict[str, Any] = {
    "png": {"dpi": 200},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}
MEDIA_TYPES = {"pdf": "application/pdf", "svg": "image/svg+xml", "csv": "text/csv"}


@dataclass(frozen=True)
class Drawn:
    """A finished figure: its files, and what the page needs to show it."""

    name: str
    caption: str
    files: dict[str, bytes]  # The keys are paths within the sweep's folder.
    addresses: dict[str, str]  # Each file as a data URL, by format.
    interactive: dict[str, Any]


def _numbers(chart: Chart) -> bytes:
    rows = [
        (" ".join((artist.axes.get_title() or artist.axes.get_ylabel() or artist.axes.get_xlabel()).split()), *each)
        for artist, data in chart.data.items()
        for each in data
        if isinstance(artist.axes, Axes) and each.value is not None
    ]
    kinds = dict.fromkeys(("panel", *Datum._fields), pl.String) | dict.fromkeys(
        ("value", "ci_low", "ci_high"), pl.Float64
    )
    at_is_number = not any(isinstance(each.at, str) for data in chart.data.values() for each in data)
    table = pl.DataFrame(rows, kinds | {"at": pl.Float64 if at_is_number else pl.String}, orient="row")
    return metrics_csv(table).encode()


def _draw(chart: Chart, name: str) -> Drawn:
    files = {"csv": _numbers(chart)}
    for suffix, options in _OPTIONS.items():
        chart.figure.savefig(buffer := io.BytesIO(), format=suffix, **options)
        chart.figure.set_layout_engine("none")  # Laying out takes as long as drawing, and once is enough.
        files[suffix] = buffer.getvalue()
    by_path = {f"figures/{name}.{suffix}": content for suffix, content in files.items()}
    addresses = {
        each: f"data:{kind};base64,{base64.b64encode(files[each]).decode()}" for each, kind in MEDIA_TYPES.items()
    }
    return Drawn(name, chart.caption, by_path, addresses, interactive(chart))


def _file_name(subject: str, chart: Chart) -> str:
    """Return a safe file name for a chart. An imported task may have any name."""
    name = f"{subject.lstrip('_')}-{chart.name}"
    return name if re.fullmatch(r"\w[\w .+-]{0,140}", name) and len(name.encode()) < 240 else slug(name)


def draw_figures(results: FittedSweep) -> tuple[dict[str, list[Drawn]], str]:
    """Return the figures, keyed by task, TRAINING or OVERVIEW, and the letters that no installed font has."""
    manifest = results.manifest
    names = pl.concat([results.metrics, results.arms]).select("model", "family", "condition", "slice")
    labels = [name for column in names for name in column.drop_nulls().unique()]
    labels += [task.model_dump_json(include={"name", "label", "views"}) for task in manifest.tasks]
    families, missing_letters = fonts_for(labels)
    with matplotlib.rc_context(STYLE | {"font.family": families}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The page says which, once.
        subjects = {TRAINING: training_charts(results), OVERVIEW: overview_charts(results)}
        subjects |= {task.name: charts(results, task) for task in manifest.tasks}
        drawn = {
            subject: [_draw(chart, _file_name(subject, chart)) for chart in its_charts]
            for subject, its_charts in subjects.items()
        }
    return drawn, missing_letters
