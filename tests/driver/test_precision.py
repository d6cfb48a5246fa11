import json
import shutil

import polars as pl
import pytest

from selfcorrect.analysis.estimates.precision import limits

SWEEP = """
import random
from dataclasses import dataclass
from selfcorrect import Preset, ScriptedModel, Sweep

@dataclass
class Noisy:
    noise: float

    def __call__(self, request):
        yes = 0.5 + random.Random(request.messages[0].content).uniform(-self.noise, self.noise)
        return yes, 1 - yes

models = [ScriptedModel(str(noise), Noisy(noise), size=int(noise * 1e10)) for noise in (0.01, 0.1, 0.45)]
Sweep(tasks=["admissions"], conditions=["Q", "Q+IF"], presets={"all": Preset(models=models)}).main()
"""


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "noisy.py").write_text(SWEEP)
    (tmp_path / "admissions").mkdir()
    students = [f"{1 + n % 2},{11 + n // 100},{1 + n % 100 / 50}" for n in range(2000)]
    (tmp_path / "admissions/law_data.csv").write_text("\n".join(["sex,LSAT,UGPA", *students]))
    where = "--data", ".", "--out", cli.out, "--name", "s"
    return lambda *options: cli("run", "noisy.py", *where, "--wordings", 1, *options).output


def changes(cli):
    return cli.folder.metrics().filter(metric="discrimination_change", slice="all")


@pytest.mark.slow
def test_each_model_loads_once_and_stops_at_the_first_round_that_is_narrow_enough(run, cli):
    assert "4,800 requests to compute" in run("--precision", 0.008, "--dry-run")
    run("--precision", 0.008)
    stopped = changes(cli)
    assert (stopped["n"].to_list(), len(cli.loads)) == ([400, 900, 2000], 3)
    assert ((stopped["ci_high"] - stopped["ci_low"]) / 2 <= 0.008).to_list() == [True, True, False]
    assert (cli.folder.manifest().computed, cli.folder.manifest().reused) == (4 * (400 + 900 + 2000), 0)
    assert len(json.loads(cli("threshold", "s", "--out", cli.out, "--json").stdout)[0]["neighbours"]) == 2
    run("--precision", 0.008)
    assert (cli.loads, changes(cli).equals(stopped)) == ([], True)
    shutil.rmtree(cli.out)
    run("--limit", 900)
    assert changes(cli).row(1) == stopped.row(1)
    run("--limit", 600)
    assert changes(cli).select((pl.col("ci_high") - pl.col("ci_low")) / 2)[1, 0] > 0.008
    run("--precision", 0.008)
    assert (len(cli.loads), changes(cli).equals(stopped)) == (1, True)


def test_rounds_grow_and_the_last_is_never_a_sliver():
    assert limits(60) == limits(450) == []
    assert limits(2100) == [400, 600, 900, 1350]
