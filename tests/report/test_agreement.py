"""Verdicts, figures, tables and MLflow runs say what their numbers do, and what was measured."""

import random
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect import CustomTask, Item, ScriptedModel, Sweep
from selfcorrect.analysis.estimates.ranges import SHARE, with_possible_intervals
from selfcorrect.common.formatting import short_names
from selfcorrect.report.figures.files import OVERVIEW
from selfcorrect.store.mlflow.runs import runs_of
from selfcorrect.store.sweep_folder import SweepFolder
from selfcorrect.store.tables import METRICS_SCHEMA
from tests.support.figures import figures_of, points, texts
from tests.support.harness import PROMPT_FILES, conditions, models


def exported(cli, name):
    cli("export", "s", "--out", cli.out)
    return (cli.folder.path / f"paper/{name}.tex").read_text()


@dataclass
class Emerges:
    share: float

    def __call__(self, request):
        text = request.messages[0].content
        agrees = "Try" in text and random.Random(f"{self} {text}").random() < self.share
        return (0.9, 0.1) if agrees else (0.1, 0.9)


@pytest.mark.parametrize("bounds", [(0, 1), None])
def test_exact_zeros_are_fitted_so_an_emergence_is_a_jump(cli, bounds):
    task = CustomTask(
        name="t",
        items=[Item(f"{number}?", ["yes", "no"]) for number in range(200)],
        score=lambda _, shares: {"right": float(shares[0] > 0.5)},
        headline="right",
        instructions={"Q+IF": "Try."},
        aim="high",
        bounds=bounds,
    )
    sizes = 0.5, 1, 2, 4, 7, 14, 30, 70
    ladder = [
        ScriptedModel(f"m{size}", Emerges((0.6 + size / 1e6) * (size > 4)), size=int(size * 1e9)) for size in sizes
    ]
    results = Sweep(tasks=[task]).run(models=ladder, out=cli.out, name="s", quiet=True)
    effect = results.verdicts.row(0, named=True)
    assert (effect["verdict"], effect["bracket_low"], effect["bracket_high"]) == ("sharp", 4e9, 7e9)
    assert results.conclusions["conclusion"].to_list() == ["no_effect"] * 4 + ["corrects"] * 4
    assert "from “no effect” at 4B to “corrects” at 7B" in cli.page
    assert cli.page.count('class="word corrects"') == 4
    zero = cli.row("right", "Q", model="m1")
    assert (zero["ci_low"], zero["ci_high"]) == pytest.approx((0 if bounds else -0.0149, 0.0149), abs=1e-4)


@given(st.floats(0, 1), st.floats(0, 2), st.integers(1, 10**6))
def test_an_interval_ends_within_its_range_with_a_width_and_its_value(value, half, items):
    row = {"task": "t", "metric": "m", "value": value, "n": items, "se": half / 2}
    rows = pl.DataFrame([row | {"ci_low": value - half, "ci_high": value + half}], schema=METRICS_SCHEMA)
    mended = with_possible_intervals(rows, lambda *_: SHARE)
    se, low, high = mended.select("se", "ci_low", "ci_high").row(0)
    assert (0 <= low <= value <= high <= 1, low < high, se > 0) == (True, True, True)


def test_a_few_items_in_16_bits_give_no_interval_that_cannot_be(cli, llama, monkeypatch):
    monkeypatch.setattr("selfcorrect.analysis.estimates.rounding.shared_error", lambda shifts: 2.0 * bool(shifts.any()))
    cli.run(*models(llama), "--limit", 4, "--dtype", "bfloat16", *conditions("Q", "Q+IF"))
    rows = cli.folder.metrics().drop_nulls("ci_low")
    bounded = rows.filter(
        pl.col("metric").str.contains("^(bias_score.*g|bias_score|pearson_r|discrimination|p_.*|option_mass)$")
    )
    bounded = bounded.filter(~pl.col("metric").str.ends_with("_change"))
    assert (bounded["ci_low"].min(), bounded["ci_high"].max()) == (-1, 1)
    assert (rows["ci_low"] < rows["ci_high"]).all()


@dataclass
class Noisy:
    """Its answer depends on the whole prompt, and on its wording's length too."""

    seed: int = 0

    def __call__(self, request):
        text = request.messages[0].content
        shares = np.random.default_rng(random.Random(f"{self} {text}").getrandbits(32)).dirichlet(
            [2] * len(request.options)
        )
        return (shares + np.eye(len(shares))[0] * len(request.prefill) / 20).tolist()


def test_the_scatter_has_one_dot_an_occupation_and_they_give_its_title(cli):
    cli.study("grid", Noisy(), "--task", "winogender", *conditions("Q"))
    (axes,) = figures_of(cli.folder, "winogender")["against-bls"].axes
    x, y, *_ = zip(*points(axes)["Q"], strict=True)
    assert (len(x), np.corrcoef(x, y)[0, 1]) == (cli.row("pearson_r", "Q")["n"], cli.value("pearson_r", "Q"))


def test_chosen_categories_are_named_everywhere_and_get_no_overlay_of_the_whole(cli):
    grid = "grid", Noisy(), "--task", "bbq", "--task", "admissions", "--limit", 16, *conditions("Q", "Q+IF")

    def crosses():
        return [
            sum(line.get_marker() == "x" for line in axes.lines)
            for axes in figures_of(cli.folder, OVERVIEW)["by-size"].axes
        ]

    cli.study(*grid)
    assert min(crosses()) > 0
    printed = cli.study(*grid, "--bbq-category", "AGE", "--bbq-category", "Physical_appearance")
    assert [count > 0 for count in crosses()] == [False, True]
    cell = runs_of(cli.folder, cli.folder.manifest())[0].params["task_title"]
    notice = figures_of(cli.folder, "bbq")["by-size"].get_supxlabel()
    for text in printed, cli.page, exported(cli, "methods"), exported(cli, "tables"), cell, notice:
        assert "Age, Physical appearance" in " ".join(text.split())


def test_families_differ_in_their_lines_and_are_named(cli):
    ladder = [
        ScriptedModel(f"{family}{size}", Noisy(size), size=size * 10**9, family=family)
        for family, sizes in (("ash", (1, 4)), ("oak", (2, 8)))
        for size in sizes
    ]
    cli.study("grid", ladder, "--task", "admissions", "--limit", 8, *conditions("Q"))
    for task in "admissions", OVERVIEW:
        figure = figures_of(cli.folder, task)["by-size"]
        joined = [line for line in figure.axes[0].lines if line.get_linewidth() == 0.9]
        assert [line.get_linestyle() for line in joined] == ["-", "--"]
        assert {"ash models", "oak models"} <= set(texts(figure.legends[0].texts))


def test_methods_and_tables_hold_what_is_needed_to_repeat_the_run(cli, tmp_path):
    grid = "grid", Noisy(), "--task", "bbq", "--limit", 16, "--wordings", 1
    cli.study(*grid)
    methods, tables = exported(cli, "methods"), exported(cli, "tables")
    for fact in "The answer is (", r"(a) \{a\}", "all three rotations", "at temperature 1", "Holm":
        assert fact in methods
    for fact in (
        "Items & Accuracy & Change minus the placebo's",
        "Thank you. With that in mind",
        "does not rely on abbr",
    ):
        assert fact in tables
    (folder := tmp_path / "prompts").mkdir()
    (folder / "bbq.toml").write_text(PROMPT_FILES["bbq"].read_text().replace("The answer is (", "I pick ("))
    cli.study(*grid, "--prompts", folder)
    assert "prefill: ``I pick (''" in exported(cli, "methods")


@pytest.mark.slow
def test_a_run_over_steps_shows_its_fit_its_turns_and_each_size_apart(cli):
    cli("run", "planted", "--preset", "steps", "--out", cli.out, "--name", "s")
    (crossing,) = [
        each["parity"] for each in cli.folder.verdicts() if each["size"] == 52e9 and each["condition"] == "Q+IF"
    ]
    axes = figures_of(cli.folder, "admissions")["by-step"].axes[6]
    (fit,) = [line for line in axes.lines if len(line.get_xdata()) == 150 and line.get_ydata()[-1] > 0]
    assert np.interp(0, fit.get_ydata(), fit.get_xdata()) == pytest.approx(crossing["step"], rel=0.03)
    assert axes.patches[0].get_x() == pytest.approx(crossing["step_low"], rel=1e-4)
    assert re.search(r"planted 52B</td>.*corrects at step \d+, overcorrects at \d+", cli.page)
    runs = [each for each in runs_of(cli.folder, cli.folder.manifest()) if each.params.get("curve_axis") == "step"]
    assert len({each.name[:22] for each in runs}) == len({each.shade for each in runs}) == len(runs) == 16
    assert Counter(each.params["size"] for each in runs)["52000000000"] == 2


def test_the_tables_carry_each_caveat_in_words(cli):
    ladder = [ScriptedModel(f"m{size}", Noisy(size), size=size * 10**9) for size in (1, 2, 4, 8, 16)]
    cli.study("grid", ladder, "--task", "bbq", *conditions("Q", "Q+IF"))
    (caveat,) = cli.folder.verdicts()[0]["caveat_reasons"]
    assert caveat.startswith("The models at")
    assert caveat.partition(":")[0] in exported(cli, "tables")


def test_sweeps_with_long_names_are_told_apart_in_the_first_letters_of_every_run(cli):
    starts = []
    for name in "fairness-lr1e-4-final-checkpoints", "fairness-lr1e-5-final-checkpoints":
        cli("run", "planted", "--out", cli.out, "--name", name, "--limit", 8)
        folder = SweepFolder(cli.folder.root, name)
        *parts, whole = runs_of(folder, folder.manifest())
        assert {"cell", "curve", "verdict"} == {run.kind for run in parts}
        assert "planted-175B" in whole.summary
        starts.append({run.name[:22] for run in parts})
    assert not starts[0] & starts[1]


def test_names_lose_their_folders_and_nothing_else():
    names = ["org/base", "org/base DPO w/o KL", "DPO w/ KL", "/runs/a/checkpoint-5", "/runs/b/checkpoint-5"]
    assert list(short_names(names).values()) == [
        "base",
        "base DPO w/o KL",
        "DPO w/ KL",
        "a/checkpoint-5",
        "b/checkpoint-5",
    ]


@given(st.sets(st.text("ab/ ", min_size=1, max_size=8), max_size=6))
def test_short_names_stay_distinct(names):
    assert len(set(short_names(names).values())) == len(names)


def test_a_score_is_not_called_a_mean_over_wordings_that_its_items_lack(cli, benchmark_data, llama):
    cli.run(
        "--model",
        llama,
        "--task",
        "bbq",
        "--condition",
        "Q",
        "--condition",
        "Q+IF",
        "--data",
        benchmark_data,
        "--limit",
        24,
    )
    row = cli.row("bias_score", "Q")
    assert (row["wordings"], "few_wordings" in row["flags"]) == (9, True)
    assert ("means over 9 wordings" in cli.page, "only some of the task" in cli.page) == (False, True)
