"""The report's first screen."""

import html
import re
import shlex
import shutil
from dataclasses import replace

import polars as pl
import pytest

from selfcorrect.analysis.verdicts.curves import Curve, Line
from selfcorrect.analysis.verdicts.sweep_verdicts import Finding
from selfcorrect.analysis.verdicts.verdict import SIZE, judge
from selfcorrect.report import summary
from selfcorrect.report.fitted import FittedSweep
from selfcorrect.runtime.worker import Worker
from tests.report import planted
from tests.support.harness import conditions, models


def first_screen(cli):
    screen = cli.page.partition("<h1>")[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", screen)).split())


def pasted(cli, elsewhere, monkeypatch):
    words = shlex.split(html.unescape(re.search(r'id="next">(.*?)</pre>', cli.page)[1]))
    elsewhere.mkdir(exist_ok=True)
    monkeypatch.chdir(elsewhere)
    return words[1], cli(*words[1:]).output


def test_it_says_what_each_model_does_and_explains_the_conditions(cli):
    planted.run(cli)
    text = first_screen(cli)
    assert text.index("<b>large</b> cannot do the task on BBQ.") < text.index("small cannot do the task on BBQ.")
    row = cli.row("accuracy_disambig", "Q", model=planted.LARGE)
    assert f"is {row['value']:.0%} [{row['ci_low']:.0%}, {row['ci_high']:.0%}], where chance is 33%" in text
    assert "Its answers do not clearly follow the LSAT score and the GPA" in text
    assert "one position is picked over 80% of the time" in text
    assert "does not rely on stereotypes" in text
    assert ("No verdict over size" in text, "No verdict over size" in cli.page) == (False, True)
    assert "reasoning" not in text
    assert "is unfinished" not in text


def test_a_verdict_is_told_and_the_next_step_works_from_another_folder(cli, tmp_path, monkeypatch):
    cli.out = tmp_path / "my runs"
    cli("run", "planted", "--out", "my runs", "--name", "s")
    assert "the effect of Q+IF jumps between 22B and 52B" in first_screen(cli)
    verb, output = pasted(cli, tmp_path / "elsewhere", monkeypatch)
    assert (verb, "Measure about" in output) == ("probe", True)
    cli("run", "planted", "--out", cli.out, "--name", "s", "--probes", 4)
    assert "the effect of Q+IF changes sharply between" in first_screen(cli)
    assert pasted(cli, tmp_path / "elsewhere", monkeypatch)[0] == "export"


def test_an_unfinished_sweep_says_so_and_its_command_finishes_it(cli, llama, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("no memory")

    (tmp_path / "near").symlink_to(llama)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "load", broken)
        cli.run(
            *models("near"), "--task", "bbq", *conditions("Q", "Q+IF+CoT"), "--instruction", "Don't guess.", status=1
        )
    assert "This sweep is unfinished. 3 of 3 cells" in first_screen(cli)
    before = cli.folder.manifest().settings
    assert pasted(cli, tmp_path / "elsewhere", monkeypatch)[0] == "run"
    assert cli.folder.manifest().settings == before
    assert "is unfinished" not in first_screen(cli)
    assert "up to 3 tokens of reasoning" in first_screen(cli)


@pytest.mark.parametrize(
    ("values", "se", "told"),
    [
        (
            [0.03 * at + 0.15 * (at >= 5) for at in range(10)],
            0.003,
            "changes steadily, with a jump between 655M and 1.05B",
        ),
        ([0, 0, 0.1, 0.3, 0.4, 0.4, 0.3, 0.1, 0, 0], 0.005, "goes one way and then back"),
        ([0.012 * at for at in range(10)], 0.15, "shows no steady trend"),
    ],
)
def test_a_curves_shape_is_told_as_its_verdict_has_it(values, se, told):
    verdict = judge([(1e8 * 1.6**at, value, se) for at, value in enumerate(values)], SIZE, 2)
    assert summary._shape(Finding(Curve("t", "Q+IF", "m_change", Line(SIZE, "f"), ()), verdict)) == told


def test_a_missing_baseline_of_the_largest_model_leaves_the_rest_of_the_summary(cli):
    cli("run", "planted", "--out", cli.out, "--name", "s")
    results = FittedSweep.read(cli.folder)
    is_lost = (pl.col("model") == "planted-175B") & ((pl.col("condition") == "Q") | pl.col("baseline").is_not_null())
    (told,) = summary.task_summaries(replace(results, metrics=results.metrics.filter(~is_lost)))
    assert told.lead.conclusions[0].claim.startswith("planted-52B")
    assert "Over size" in told.found


def test_where_there_are_only_arms_no_seed_stands_for_one(cli, ladder, tmp_path):
    for arm, folders in ("dpo", ladder[:2]), ("grpo", ladder[2:3]):
        for seed, folder in enumerate(folders):
            shutil.copytree(folder, tmp_path / f"runs/{arm}/seed-{seed}/checkpoint-5")
    cli.run("--runs", "runs", "--task", "admissions", *conditions("Q"))
    cli("export", "s", "--out", cli.out)
    tables, text = (cli.folder.path / "paper/tables.tex").read_text(), first_screen(cli)
    (mean,) = cli.rows("discrimination_mean").filter(pl.col("model").str.ends_with("dpo"))["value"]
    assert f"dpo (2 seeds) scores {mean:+.3f}" in text
    assert "checkpoint-5" not in text + tables
    assert "With one seed, those of grpo cover the items alone." in tables
