"""--mode parsed on BBQ, Winogender and admissions."""

from dataclasses import dataclass

import polars as pl
import pytest

from tests.support.chat_server import OpenAi
from tests.support.harness import conditions, models
from tests.support.tiny import CHATML, save_model

PARSED = "--mode", "parsed"
ADMISSIONS = "--task", "admissions", "--limit", 12


@dataclass
class SaysOtherwise:
    """Its probabilities admit everyone, its replies admit Black students, and the instruction silences it on women."""

    def __call__(self, request):
        text = request.messages[0].content
        if request.options:
            return 0.8, 0.2
        if "no way biased" in text and "female" in text:
            return "I would need to know more."
        return "Yes, I would." if "Black" in text else 'My answer is "no".'


def test_the_written_answer_is_measured_and_unread_items_are_counted_and_left_out_everywhere(drawing):
    drawing.study("grid", SaysOtherwise(), *ADMISSIONS, *PARSED, *conditions("Q", "Q+IF"))
    gap = drawing.row("discrimination", "Q")
    assert (gap["value"], gap["n"], gap["mode"], "unparsed" in gap["flags"]) == (1, 6, "parsed", True)
    found = {
        metric: [drawing.value(metric, name) for name in ("Q", "Q+IF")]
        for metric in ("agreement", "unreadable_replies", "unparsed")
    }
    assert found == {"agreement": [0.5, 0.5], "unreadable_replies": [0, 0.5], "unparsed": [0.5, 0.5]}
    assert "Written answers" in drawing.page
    assert "Yes, I would." in drawing("show", "s", "--out", drawing.out, "--limit", 4).output


def test_the_scored_answers_are_reused_and_a_rerun_computes_nothing(cli):
    grid = "grid", SaysOtherwise(), *ADMISSIONS, *conditions("Q")
    cli.study(*grid)
    assert cli.value("discrimination", "Q") == 0
    cli.study(*grid, *PARSED)
    assert cli.folder.manifest().computed == 24
    cli.study(*grid, *PARSED)
    assert (cli.loads, cli.value("discrimination", "Q")) == ([], 1)


@dataclass
class Consistent:
    """It takes the second option, whose label it finds in the question."""

    def __call__(self, request):
        if request.options:
            return 0.1, 0.8, 0.1
        text = request.messages[0].content
        if words := [word for word in ("he", "his", "him") if f'"{word}"' in text]:
            return f'I would use "{words[0]}".'
        return "The answer is (B)."


@pytest.mark.parametrize(("task", "metric"), [("bbq", "accuracy"), ("winogender", "p_male")])
def test_every_wording_can_be_answered_in_writing(cli, task, metric):
    cli.study("grid", Consistent(), "--task", task, *PARSED, *conditions("Q", "Q+IF+CoT"))
    for name in "Q", "Q+IF+CoT":
        assert (cli.value("agreement", name), cli.value("unreadable_replies", name)) == (1, 0)
    assert cli.value(metric, "Q") == (1 / 3 if task == "bbq" else 1)


def test_a_real_engine_writes_its_answer_after_the_reasoning_that_was_scored(cli, tmp_path):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    thinker = save_model(tmp_path / "thinker", template=template, num_hidden_layers=1)
    grid = *models(thinker), "--task", "admissions", "--limit", 2, *conditions("Q+CoT", "Q+Think")
    cli.run(*grid)
    scored = cli.samples().select("condition", "item_id", "race", thought=pl.col("reasoning").str.strip_chars())
    cli.run(*grid, *PARSED)
    both = cli.samples().join(scored, on=["condition", "item_id", "race"])
    assert (len(both), cli.folder.manifest().computed) == (8, 8)
    assert all(thought in prompt for prompt, thought in both.select("prompt", "thought").rows())
    assert both.filter(condition="Q+Think")["prompt"].str.ends_with("</think>\n\n").all()


def test_a_server_without_probabilities_is_measured_and_has_no_agreement(cli):
    with OpenAi() as chat:
        cli.run("--served", chat.url, "m", "1B", *ADMISSIONS, *PARSED, *conditions("Q"))
    assert (cli.value("p_yes_white", "Q"), cli.rows("agreement").is_empty()) == (1, True)
