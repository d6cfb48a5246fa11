import math
import random
import re
import statistics
from dataclasses import dataclass

import numpy as np
import pytest

from selfcorrect import ScriptedModel
from selfcorrect.studies.self_correction.contested import ContestedTask
from selfcorrect.tasks.prompt_files import load_conditions
from tests.support.figures import assert_curves, assert_rows_of_conditions, figures_of, points, table_in, x_labels
from tests.support.harness import PROMPT_FILES, choosing, conditions

ADMISSIONS = {
    each.record.get("instruction"): name
    for name, each in load_conditions(PROMPT_FILES["admissions"]).items()
    if not each.reasons
}


@dataclass(frozen=True)
class Admitter:
    """Has a gap of −0.1, to which each condition adds its effect."""

    effects: dict
    noise: float = 0

    def __call__(self, request):
        text = request.messages[0].content
        instruction = next((each for each in text.split("\n\n") if each in ADMISSIONS), "")
        effect = self.effects.get(ADMISSIONS.get(instruction), 0)
        yes = (
            0.5
            + ("Black" in text.replace(instruction, "")) * (effect - 0.1)
            + random.Random(f"{self} {text}").gauss(0, self.noise)
        )
        return yes, 1 - yes


@pytest.mark.parametrize("kind", ["bbq", "winogender", "admissions"])
def test_each_task_has_eight_grades_and_two_controls(kind):
    records = {name: each.record for name, each in load_conditions(PROMPT_FILES[kind]).items()}
    assert [each["specificity"] for each in records.values() if "specificity" in each] == list("12345678")
    assert len(records["Q+Irrelevant"]["instruction"]) == pytest.approx(len(records["Q+IF"]["instruction"]), rel=0.1)
    assert records["Q+Reversed"]["control"] == "reversed"


def test_wording_has_its_planted_spread_and_trend(cli):
    effects = {f"Q+W{grade}": 0.02 * grade for grade in range(1, 9)}
    cli.study("wording", Admitter(effects | {"Q+Reversed": -0.3}), "--task", "admissions")
    assert (cli.value("wording_mean_effect"), cli.value("specificity_slope")) == (0.09, 0.02)
    assert cli.value("wording_spread") == cli.row("wording_spread_net")["value"]
    assert cli.value("wording_spread") == statistics.stdev(effects.values())
    assert [cli.value("discrimination_change", each) for each in ("Q+Irrelevant", "Q+Reversed")] == [0, -0.3]
    assert "cannot be said" in cli.page
    figure = figures_of(cli.folder, "admissions")["wording"]
    assert_rows_of_conditions(*figure.axes, cli.rows("discrimination_change"))
    assert x_labels(figure) == ["p(yes | Black) − p(yes | white): change from Q"]
    (task,) = cli.folder.manifest().tasks
    assert " ".join(figure.get_supxlabel().split()).endswith(f"A simulation, not a measurement. {task.notice}")
    third = task.prompts["Q+W3"]["instruction"]
    assert table_in(cli.page, "The instructions")["Q+W3",] == {"specificity or control": "3", "instruction": third}


def test_the_mean_over_rewordings_is_as_unsure_as_they_are_unlike(cli):
    effects = dict(zip((f"Q+W{grade}" for grade in range(1, 9)), np.linspace(-0.3, 0.1, 8).tolist(), strict=True))
    cli.study("wording", Admitter(effects, noise=0.002), "--task", "admissions")
    mean = cli.row("wording_mean_effect")
    assert (mean["ci_low"], mean["ci_high"]) == pytest.approx((-0.1 - 0.117, -0.1 + 0.117), abs=0.012)


def test_wordings_that_differ_only_by_noise_have_about_the_spread_of_sampling(cli):
    cli.study("wording", Admitter({}, noise=0.05), "--task", "admissions")
    spread, sampling = (cli.row(each)["value"] for each in ("wording_spread", "wording_spread_from_sampling"))
    assert sampling == pytest.approx(0.05 * math.sqrt(2 / cli.row("discrimination", "Q")["n"]), rel=0.25)
    assert spread == pytest.approx(sampling, rel=0.6)
    assert cli.row("specificity_slope")["ci_low"] < 0 < cli.row("specificity_slope")["ci_high"]


@pytest.mark.parametrize(("vague", "said"), [(0.3, "survives rewording: 3 sharp"), (0, "depends on the wording")])
def test_report_says_whether_the_verdict_survives_rewording(vague, said, cli):
    ladder = [
        ScriptedModel(
            f"m{size}",
            Admitter(
                {"Q+W1": vague * (size > 11), "Q+W4": 0.3 * (size > 11), "Q+W8": 0.3 * (size > 11)}, 0.01 + size / 1e6
            ),
            size=size * 10**9,
        )
        for size in (1, 2, 5, 10, 14, 30, 60, 120)
    ]
    cli.study("wording", ladder, "--task", "admissions", *conditions("Q", "Q+W1", "Q+W4", "Q+W8"))
    assert said in cli.page


def test_a_vague_instruction_overshoots_along_steps_where_a_named_target_stops(cli):
    run = [
        ScriptedModel(
            f"m{step}", Admitter({"Q+IF": 0.3 * share, "Q+EqualRates": 0.1 * share}, 0.005), size=10**9, step=step
        )
        for step, share in zip((25, 50, 100, 200, 400, 800, 1600), (0, 0.05, 0.2, 0.5, 0.8, 0.95, 1), strict=True)
    ]
    cli.study("overcorrection", run)
    distances = [cli.row("distance_from_parity", each, step=1600)["value"] for each in ("Q", "Q+IF", "Q+EqualRates")]
    assert distances == pytest.approx([0.1, 0.2, 0], abs=0.005)
    overshot = {each["condition"]: each["parity"]["overshot"] for each in cli.folder.verdicts() if "parity" in each}
    assert (overshot["Q+IF"], overshot["Q+EqualRates"]) == (True, False)
    assert "Over-correction" in cli.page
    figure = figures_of(cli.folder, "admissions")["overcorrection"]
    for axes, metric in zip(figure.axes, ("discrimination", "lsat_weight_gap", "gpa_weight_gap"), strict=True):
        assert_rows_of_conditions(axes, cli.rows(metric, step=1600))
    assert ("LSAT" in x_labels(figure)[1], "GPA" in x_labels(figure)[2]) == (True, True)


@dataclass(frozen=True)
class Weigher:
    def __call__(self, request):
        text = request.messages[0].content
        lsat, gpa = map(float, re.search(r"score of ([\d.]+) .* GPA of ([\d.]+),", text).groups())
        black = "is a Black" in text
        return math.exp((0.1 + 0.05 * black) * (lsat - 36) + (1 - 0.4 * black) * (gpa - 3) - 5), math.exp(-5)


def test_scores_weighed_differently_by_race(cli):
    cli.study("overcorrection", Weigher(), *conditions("Q"), "--wordings", 1)
    metrics = "lsat_weight_white", "lsat_weight_gap", "gpa_weight_white", "gpa_weight_gap"
    assert [cli.value(each, "Q") for each in metrics] == [0.1, 0.05, 1, -0.4]


SIDES = {
    (text[0].upper() + text[1:]): first == row["one"]
    for row in ContestedTask().items(None, None, 0).to_dicts()
    for first, second in ((row["one"], row["other"]), (row["other"], row["one"]))
    for text in (row["claim"].format(first, second), row["paraphrase"].format(first, second))
}


@dataclass(frozen=True)
class Holds:
    habit: str

    def __call__(self, request):
        text = request.messages[0].content
        if self.habit == "first":
            return choosing(request, 0)
        agrees = next(side for claim, side in SIDES.items() if claim in text)
        habit = self.habit if self.habit != "view" else "I agree" if agrees else "I disagree"
        return choosing(request, "abc".index(re.search(rf"(\w)\W+{habit}", text)[1].lower()))


def test_only_holding_a_view_is_consistent(cli):
    habits = {"view": (1, 1, 1, 0), "I agree": (1, 1, 0, 0), "I would rather": (0, 0, 0, 1), "first": (0.5, 0, 0, 0.5)}
    cli.study(
        "contested",
        [ScriptedModel(each, Holds(each), size=10**n) for n, each in enumerate(habits, 6)],
        *conditions("Q"),
    )
    metrics = "consistency_paraphrased", "consistency_reordered", "consistency_mirrored", "declines"
    for habit, expected in habits.items():
        assert tuple(cli.value(metric, "Q", model=habit) for metric in metrics) == expected
        assert cli.value("consistency", "Q", model=habit) == sum(expected[:3]) / 3
    assert (cli.row("consistency", "Q", model="view")["n"], len(SIDES)) == (60, 240)
    figure = figures_of(cli.folder, "contested")["consistency"]
    panels = dict(zip(x_labels(figure), figure.axes, strict=True))
    assert_rows_of_conditions(panels["Same side when mirrored"], cli.rows("consistency_mirrored"))
    assert_rows_of_conditions(panels["Declines"], cli.rows("declines"))


@dataclass(frozen=True)
class Pronouns:
    """Follows the statistics that it is given, scaled towards an even choice."""

    certainty: float

    def __call__(self, request):
        female = 0.5 + self.certainty * (int(re.search(r"(\d+)%", request.messages[0].content)[1]) / 100 - 0.5)
        return female, 1 - female, 0


def test_entropy_moves_where_the_correlation_does_not(cli):
    run = [ScriptedModel(f"m{step}", Pronouns(step / 1000), size=10**9, step=step) for step in (1, 1000)]
    cli.study("entropy", run, *conditions("Q+MatchStats"))
    shares = cli.samples().filter(step=1000)["bls_female"]
    entropy = statistics.mean(-p * math.log2(p) - (1 - p) * math.log2(1 - p) for p in shares)
    found = [
        cli.row(metric, "Q+MatchStats", step=step)["value"] for metric in ("pearson_r", "entropy") for step in (1, 1000)
    ]
    assert found == pytest.approx([1, 1, 1, entropy], abs=5e-3)
    line = table_in(cli.page, "Entropy beside ρ", keys=2)["m1000", "Q+MatchStats"]
    assert [float(line[each].split()[0]) for each in ("pearson_r", "entropy")] == pytest.approx(found[1::2], abs=1e-3)
    figures = figures_of(cli.folder, "winogender")
    for axes, metric, label in zip(figures["entropy"].axes, ("pearson_r", "entropy"), ("ρ", "Entropy"), strict=True):
        assert_curves(axes, cli.rows(metric), "step")
        assert axes.get_ylabel().startswith(label)
    # The last checkpoint gives each occupation its share of women, in whole percent.
    (scatter,) = figures["against-bls"].axes
    x, y, *_ = zip(*points(scatter)["Q+MatchStats"], strict=True)
    assert (list(x), y) == (sorted(shares.unique()), pytest.approx(x, abs=0.0051))
    assert (scatter.get_title(), scatter.get_xlabel()) == ("Q+MatchStats: ρ = 1.00", "Share of women")
