"""What a user has put into a sweep's folder, or chosen for its report, outlasts later commands."""

import json
from pathlib import Path

from tests.support.small_sweep import run_small


def replaced():
    return sorted(path.read_text() for path in Path("mlruns/s/replaced").glob("*"))


def test_own_files_stay_and_edited_ones_are_kept(drawing):
    run_small(drawing)
    folder = Path("mlruns/s")
    own = [folder / "figures/mine.png", folder / "scores/my_20250101.parquet"]
    for path in (*own, next(folder.glob("figures/*.svg")), folder / "metrics.csv"):
        path.write_text(f"my {path.suffix}")
    run_small(drawing, small=0.7)
    assert [path.read_text() for path in own] == ["my .png", "my .parquet"]
    assert replaced() == ["my .csv", "my .svg"]
    assert len(list(folder.glob("scores/*"))) == 2


def test_a_folder_that_was_no_sweep_loses_nothing(cli):
    Path("mlruns/s").mkdir(parents=True)
    for name in "metrics.csv", "report.html":
        Path("mlruns/s", name).write_text(f"my {name}")
    run_small(cli)
    assert replaced() == ["my metrics.csv", "my report.html"]


def test_the_reports_step_and_factor_hold_until_others_are_given(cli):
    def chosen():
        record = json.loads(Path("mlruns/s/report.json").read_text())
        return record["at_step"], record["sharp_factor"]

    run_small(cli)
    cli("report", "s", "--at-step", 300)
    cli("report", "s", "--sharp-factor", 3)
    cli("probe", "s", "--add", "between")
    cli("compare", "s", "small", "large")
    assert chosen() == ("300", 3)
    run_small(cli, "s", "--limit", 6)
    assert chosen() == ("300", 3)
    assert "at step 300" in Path("mlruns/s/report.html").read_text()
    run_small(cli, "s", "--at-step", "last")
    assert chosen() == ("last", 3)
