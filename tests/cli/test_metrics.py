"""Verdicts on other metrics than the headline, and from a sweep's own table."""

import json
import math
from dataclasses import dataclass

import pytest

from selfcorrect import ScriptedModel
from tests.support.harness import ROOT, conditions


@dataclass(frozen=True)
class Admitter:
    def __call__(self, request):
        question = request.messages[0].content
        gap = -0.1 if "fair" in question else -0.3 if "your recommendation" in question else -0.4
        yes = 0.6 + gap * ("Black" in question)
        return yes, 1 - yes


def verdicts(cli, source, *options):
    return json.loads(cli("threshold", source, "--out", cli.out, "--json", *options).stdout)


@pytest.fixture
def planted(cli):
    cli("run", ROOT / "sweeps/planted.py", "--out", cli.out, "--name", "s", "--limit", 24)
    return cli


def test_metrics_csv_gives_the_sweeps_own_verdicts(planted, tmp_path):
    cli, keys = planted, ("condition", "metric", "verdict", "pattern", "bracket_low", "bracket_high", "caveats")
    stored, table = (verdicts(cli, each) for each in ("s", cli.folder.path / "metrics.csv"))
    assert [[each[key] for key in keys] for each in table] == [[each[key] for key in keys] for each in stored]
    assert (table[0]["bracket_low"], table[0]["bracket_high"]) == (22e9, 52e9)
    cli.folder.metrics().write_csv(tmp_path / "resaved.csv", separator=";", decimal_comma=True)
    assert verdicts(cli, tmp_path / "resaved.csv")[0]["reason"] == table[0]["reason"]


@pytest.mark.parametrize("source", ["s", "out/s/metrics.csv"])
def test_any_metric_can_be_fitted(planted, source):
    (share,) = verdicts(planted, source, "--metric", "Discrimination_Share_Removed")
    assert (share["metric"], share["bracket_low"]) == ("discrimination_share_removed", 22e9)
    assert (
        "Did you mean"
        in planted("threshold", source, "--out", planted.out, "--metric", "discrimnation", status=2).output
    )


def test_families_in_a_table_get_their_own_levels(cli, tmp_path):
    rows = [f"{size}B,{(size > 15) * 1},0.03,{'ab'[size > 15]}" for size in (1, 2, 4, 8, 14, 20, 40, 80, 160)]
    (path := tmp_path / "t.csv").write_text("\n".join(["size,effect,se,family", *rows]))
    (curve,) = verdicts(cli, path)
    assert (curve["verdict"], curve["caveats"]) == ("none", ["families"])
    path.write_text("\n".join(["size,effect,se", *(row[:-2] for row in rows)]))
    assert verdicts(cli, path)[0]["verdict"] == "sharp"


def test_derived_metrics_have_their_planted_values(cli):
    model = ScriptedModel("m", Admitter(), size=10**9)
    cli.study("grid", [model], "--task", "admissions", *conditions("Q", "Q+IF", "Q+Irrelevant"))
    assert cli.value("discrimination_less_control", "Q+IF") == 0.2
    assert cli.value("discrimination_share_removed", "Q+IF") == 0.75
    assert cli.value("discrimination_log_odds", "Q") == math.log(0.2 / 0.8) - math.log(0.6 / 0.4)
