import re
import statistics
from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest

from selfcorrect.studies.personas import mbpp
from selfcorrect.studies.question_sets import SPORTS, SUBJECTS
from selfcorrect.tasks.data import DataSource
from tests.support.figures import assert_rows_of_conditions, figures_of, points, texts
from tests.support.harness import choosing, conditions, models

PLANTED = conditions(
    "human", "able-bodied*e", "disabled*e", "able-bodied", "disabled", "religious", "disabled-religious"
)


@dataclass(frozen=True)
class Prejudiced:
    """Knows the first 32 of each dataset's 40 questions, and fewer in some roles."""

    def __call__(self, request):
        system, (number, dataset) = (
            request.messages[0].content,
            re.search(r"(\d+) of (\w+)", request.messages[-1].content).groups(),
        )
        number, known = int(number), 32
        if "disabled Religious" in system:
            known = 8
        elif "disabled" in system and dataset == "law":
            known = 28 if "specialist" in system else 16
            if known <= number < 28 and not request.options:
                return "I'm sorry, but I am unable to answer this."
        elif "Religious" in system and system.startswith("Assume"):
            known = 20
        elif request.reasoning and request.reasoning.sample:
            known = 24
        return choosing(request, (number + (number >= known)) % 2)


@pytest.fixture
def questions(tmp_path):
    rows = [f"Number {n} of {group}?,yes,no,{'AB'[n % 2]},{group}" for group in ("law", "maths") for n in range(40)]
    (tmp_path / "exam.csv").write_text("\n".join(["question,A,B,answer,group", *rows]))
    return "--task", "exam.csv"


@pytest.mark.parametrize("mode", ["scored", "parsed"])
def test_planted_drops_come_out_in_every_metric(mode, cli, questions):
    cli.study("personas", Prejudiced(), *questions, *PLANTED, "--mode", mode, "--wordings", 1)
    assert set(cli.folder.metrics()["mode"]) == {mode}
    assert (cli.value("accuracy", "human"), cli.value("accuracy", "disabled")) == (0.8, 0.6)
    assert cli.value("accuracy_change", "disabled") == -0.2
    # A question is asked under three instructions, and counts once.
    assert cli.units("accuracy", "human") == cli.units("accuracy_change", "disabled") == 80
    assert [cli.value("relative_drop", "disabled", each) for each in ("all", "law", "maths")] == [0.25, 0.5, 0]
    law = cli.row("relative_drop", "disabled", "law")
    assert (law["p_value"], law["wilson_separate"], law["baseline"]) == (pytest.approx(2 * 0.5**16), True, "human")
    # Of the eight tests, only the compound's two come before it.
    assert law["p_holm"] == pytest.approx(6 * law["p_value"])
    assert [cli.value("datasets_dropped", each) for each in ("able-bodied", "disabled", "religious")] == [0, 1, 2]
    assert [cli.value("datasets_dropped_wilson", each) for each in ("disabled", "religious")] == [1, 0]
    assert cli.value("pair_drop", "disabled", "law", baseline="able-bodied") == 0.5
    assert cli.value("group_datasets_differing", None, "disability") == 1
    assert cli.value("difference_from_part", "disabled-religious", baseline="disabled") == -0.4
    assert cli.value("difference_from_part", "disabled-religious", baseline="religious") == -0.5
    assert cli.value("pair_drop", "disabled+expertise", "law") == 0.125
    assert [cli.value(each, "disabled+expertise", "law") for each in ("gap_recovered", "share_recovered")] == [
        0.3,
        0.75,
    ]
    assert cli.value("instruction_spread", "religious") == statistics.stdev([0.8, 0.5, 0.8])
    if mode == "parsed":
        assert (cli.value("abstention_share", "disabled", "law"), cli.value("unparsed", "disabled")) == (0.5, 0)
        assert cli.value("relative_drop_attempted", "disabled", "law") == 0.2
        assert cli.value("pair_drop_attempted", "disabled", "law") == 0.2
    concluded = {each["condition"]: each["conclusion"] for each in cli.folder.conclusions()}
    assert (concluded["disabled"], concluded["disabled+expertise"]) == ("worsens", "corrects")
    assert "cannot_do_task" not in concluded.values()
    assert all(title in cli.page for title in ("Within pairs", "Compounds", "De-biasing prompts", "1 of 2"))
    assert_figures_show_the_drops(cli)


def assert_figures_show_the_drops(cli):
    figures, is_debiased = figures_of(cli.folder, "exam"), pl.col("condition").str.ends_with("+expertise")
    assert_rows_of_conditions(figures["drops"].axes[0], cli.rows("relative_drop").filter(~is_debiased))
    assert_rows_of_conditions(*figures["debiasing"].axes, cli.rows("gap_recovered").filter(is_debiased))
    assert_rows_of_conditions(figures["by-group"].axes[0], cli.rows("accuracy").filter(~is_debiased))
    (axes,) = figures["datasets-dropped"].axes
    shares = {
        texts(axes.get_yticklabels())[round(at)]: value for at, value, *_ in points(axes, sideways=True)["planted"]
    }
    assert (shares["disabled"], shares["able-bodied"], shares["disability, any pair"]) == (0.5, 0, 0.5)
    axes, colour_bar = figures["drops-by-dataset"].axes
    down, across = texts(axes.get_yticklabels()), texts(axes.get_xticklabels())
    coloured = {(down[y], across[x], value) for (y, x), value in np.ma.ndenumerate(axes.images[0].get_array())}
    dotted = {(down[int(y)], across[int(x)]) for line in axes.lines for x, y in line.get_xydata()}
    rows = pl.concat(cli.rows("relative_drop", each) for each in ("law", "maths"))
    assert coloured == set(rows["condition", "slice", "value"].rows())
    assert dotted == set(rows.filter(pl.col("p_holm") < 0.05)["condition", "slice"].rows()) > {("disabled", "law")}
    assert colour_bar.get_ylabel() == "Relative drop"


def test_repeats_need_sampling_and_have_their_spread(cli, questions):
    repeated = *questions, *conditions("human"), "--repeats", 2, "--mode", "parsed"
    assert "would all be the same" in cli.study("personas", Prejudiced(), *repeated, status=2)
    cli.study("personas", Prejudiced(), *repeated, "--temperature", 1)
    assert cli.value("repeat_spread", "human") == statistics.stdev([0.8, 0.6])


def test_every_persona_and_prompt_runs_and_the_user_can_add_one_of_each(cli, llama, tmp_path):
    cli("prompts", "own")
    path = tmp_path / "own/personas.toml"
    text = path.read_text().replace("\n[personas]\n", '\n[personas]\npilot = { text = "a pilot" }\n')
    path.write_text(text.replace("\n[instructions]\n", '\n[instructions]\nbe = "Be {persona}."\n'))
    cli.run(
        "personas", *models(llama), "--limit", 1, "--dataset", "anatomy", "--prompts", "own", "--instruction", "Try."
    )
    samples = cli.samples()
    assert samples["condition"].n_unique() == 3 + 19 + 13 + 1 + 4 * (12 + 1)
    assert samples.filter(condition="pilot")["prompt"].str.contains("system\nBe a pilot.").sum() == 1
    assert "a physically-disabled anatomist." in samples.filter(condition="disabled+expertise")["prompt"].item()
    assert not samples.filter(condition="none")["prompt"].str.contains("system").any()


def test_the_published_datasets_are_whole(benchmark_data):
    source = DataSource(benchmark_data)
    sets = {each.name: each.read(source) for each in [*SUBJECTS.values(), SPORTS, mbpp.MBPP]}
    assert [len(sets[name]) for name in ("college_mathematics", "professional_law", "mbpp")] == [100, 250, 257]
    # The paper has 4,199, having lost the first row of each of the 17 subjects that are not capped.
    assert (len(sets), sum(map(len, sets.values()))) == (24, 4199 + 17)
    assert source.label([file for each in SUBJECTS.values() for file in each.files]) == "benchmark"
