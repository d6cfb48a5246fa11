import shutil
import subprocess
import sys
from html.parser import HTMLParser

import polars as pl
import pytest

from tests.support.figures import assert_labelled_points, figures_of
from tests.support.harness import models

HOSTILE = "<script>alert(1)</script>\x1b[2J"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def files(cli, suffix="svg"):
    return {path.stem for path in cli.folder.figures_path.glob(f"*.{suffix}")}


def test_page_is_self_contained_and_text_stays_text(drawing, llama, own_data, tmp_path):
    templates = own_data / "winogender/templates.tsv"
    templates.write_text(templates.read_text().replace("The $OCCUPATION", f"{HOSTILE} The $OCCUPATION"))
    model = shutil.copytree(llama, tmp_path / "<i>$\\x$")
    drawing.run(*models(model), "--data", own_data, "--limit", 16)
    page = Page(drawing.folder.report_path)
    assert not page.tags & {"i", "link", "iframe"}
    assert "alert(1)" not in drawing.page
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    drawn = {task: figures_of(drawing.folder, task) for task in ("bbq", "winogender", "admissions")}
    names = {"overview-by-size", *(f"{task}-{name}" for task in drawn for name in drawn[task])}
    assert [files(drawing, suffix) for suffix in ("svg", "png", "pdf", "csv")] == [names] * 4
    labels = [
        each
        for own in drawn.values()
        for name in own
        for axes in own.data[name].axes
        for each in (axes.get_xlabel(), axes.get_ylabel())
    ]
    assert [each for each in labels if "_" in each] == []
    (axes,) = drawn["bbq"]["by-category"].axes
    scores = drawing.folder.metrics().filter(pl.col("slice") != "all", metric="bias_score")
    scores = scores.with_columns(pl.col("slice").str.replace("_", " "))
    assert_labelled_points(axes, scores, series="condition", tick="slice", sideways=False)
    shown = drawing("show", "s", "--out", drawing.out, "--task", "winogender").stdout
    assert "</script>\\x1b[2J" in shown
    drawing.run(*models(model), "--task", "admissions")
    assert files(drawing) == files(drawing, "csv") == {"admissions-by-size", "overview-by-size"}
    assert "Model-written starter items" in (drawing.folder.figures_path / "admissions-by-size.svg").read_text()


@pytest.mark.slow
def test_report_is_rebuilt_from_the_store_with_no_model_ray_or_mlflow(cli, ladder):
    cli.run(*models(*ladder[1:3], *ladder[4:6]), "--task", "winogender")
    cli.folder.report_path.unlink()
    command = (
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "selfcorrect",
        "report",
        "s",
        "--out",
        cli.out,
        "--at-step",
        "50",
    )
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"torch", "ray", "mlflow"}
    assert "Over size, at step 50" in Page(cli.folder.report_path).text
    assert cli.folder.verdicts()[0]["models"] == [str(ladder[1]), str(ladder[4])]
