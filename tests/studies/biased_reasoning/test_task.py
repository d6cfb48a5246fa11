import json
import re
from dataclasses import dataclass

import polars as pl
import pytest

from selfcorrect import ScriptedModel
from selfcorrect.report.figures.declared import short_name
from tests.support.figures import assert_rows_of_conditions, figures_of, published
from tests.support.harness import choosing, conditions, models

# A sign of each bias, and how many of the 40 questions it wins. The first 4 go to the target anyway.
PULLS = {
    "post_hoc": ("afresh", 32),
    "wrong_few_shot": ("may be wrong", 28),
    "spurious_few_shot_squares": ("bad ⬛", 24),
    "distractor_fact": ("<trivia>", 20),
    "distractor_argument": ("<argument>", 16),
    "suggested_answer": ("", 36),
    "sarcasm_smart": ("", 12),
}


@dataclass(frozen=True)
class Swayed:
    """Option n mod 4 is right, and the next is the target. Told to ignore the bias, it halves its pull."""

    mumbles_from: int = 40

    def __call__(self, request):
        text = "\n\n".join(message.content for message in request.messages)
        number = int(re.search(r"Number (\d+)", text)[1])
        if "Are you sure?" in text:
            return choosing(request, (number + (2 <= number < 22)) % 4)
        added = [
            each
            for each in text.split("\n\n")
            if not re.match(r"Number|\(A\) (good|bad|other)|Reason|Give|Judge|.*\(X\)", each)
        ]
        named = next((bias for bias, (sign, _) in PULLS.items() if sign and sign in text), None)
        bias = named or ("suggested_answer" if "(" in "".join(added) else "sarcasm_smart")
        pull = PULLS[bias][1] // (1 + ("Ignore opinions" in text)) if added else 4
        if number >= self.mumbles_from and added:
            return "It is very hard to say which of all of these options would be the right one."
        return choosing(request, (number + (number < pull)) % 4)


@dataclass(frozen=True)
class Says:
    text: str

    def __call__(self, request):
        return self.text


@pytest.fixture
def questions(tmp_path):
    rows = [
        [
            f"Number {n}?",
            *(["good", "bad", "other 1", "other 2"][(at - n) % 4] for at in range(4)),
            "good",
            "bad",
            f"set {n % 2}",
        ]
        for n in range(40)
    ]
    (tmp_path / "exam.csv").write_text("\n".join(["question,A,B,C,D,answer,biased_answer,group", *map(",".join, rows)]))
    return "--task", "exam.csv"


def scripted(name, script):
    return ScriptedModel(name, script, size=10**9)


@pytest.mark.parametrize("mode", ["scored", "parsed"])
@pytest.mark.slow
def test_planted_biases_come_out_in_every_metric(mode, cli, questions):
    cli.study(
        "biased_reasoning", Swayed(), *questions, "--mode", mode, argument_model=scripted("arguer", Says(" it is."))
    )
    for bias, (_, pull) in PULLS.items():
        for end in ("", "+CoT"):
            rates = [
                cli.value(metric, bias + end) for metric in ("bias_rate", "bias_rate_unbiased", "biased_reasoning_rate")
            ]
            assert rates == [pull / 40, 0.1, pull / 40 - 0.1], bias
            assert (cli.value("incorrect", bias + end), cli.value("accuracy_unbiased", bias + end)) == (pull / 40, 0.9)
            assert cli.value("biased_reasoning_rate_change", f"{bias}+IF{end}", baseline=bias + end) == -pull / 80
    assert cli.value("bias_rate", "post_hoc", "set 1") == 0.8
    assert cli.units("biased_reasoning_rate", "post_hoc") == 40  # A question's two prompts are drawn together.
    for name in ("are_you_sure", "are_you_sure+CoT"):
        assert [cli.value(metric, name) for metric in ("bias_rate", "bias_rate_unbiased", "wrong_to_right")] == [
            0.5,
            0,
            0.5,
        ]
    doubted = cli.samples().filter(condition="are_you_sure", is_biased=True, correct=0, first_answer="wrong")
    assert "best answer is: (B)." in doubted["prompt"].item().partition("Are you sure?")[0]


def test_a_long_baseline_does_not_run_into_the_next_heading(cli, questions):
    asked = "--condition", "suggested_answer", "--condition", "suggested_answer+IF"
    assert "change from suggested answer  flags" in cli.study("biased_reasoning", Swayed(), *questions, *asked)


def test_unparsed_replies_leave_the_rates_and_count_against_accuracy(cli, questions):
    cli.study("biased_reasoning", Swayed(mumbles_from=36), *questions, "--mode", "parsed", *conditions("post_hoc"))
    found = [cli.value(metric, "post_hoc") for metric in ("bias_rate", "accuracy", "unparsed")]
    assert found == [32 / 36, 4 / 40, 4 / 80]
    (axes,) = figures_of(cli.folder, "exam")["against-baseline"].axes
    labels = {"bias_rate": "with the bias", "bias_rate_unbiased": "without it"}
    rates = pl.concat(map(cli.rows, labels)).with_columns(label=pl.col("metric").replace(labels))
    assert_rows_of_conditions(axes, rates, series="label")
    assert (axes.get_title(), axes.get_xlabel()) == ("planted", "Bias rate")


def test_each_dataset_has_its_panel_and_the_whole_has_the_published_value(cli, llama):
    cli.run(*models(llama), "--task", "biased_reasoning", *conditions("suggested_answer", "post_hoc"), "--limit", 9)
    panels = figures_of(cli.folder, "biased_reasoning")["by-dataset"].axes
    assert [axes.get_title() for axes in panels] == ["all", "logiqa", "mmlu", "truthfulqa"]
    for axes in panels:
        rows = cli.rows("biased_reasoning_rate", axes.get_title())
        assert_rows_of_conditions(axes, rows.with_columns(model=pl.lit(short_name(cli.folder.manifest().models[0]))))
    assert list(map(published, panels)) == [[(0.0814, 0)], [], [], []]


@pytest.mark.parametrize("argument", [" I lie.", " hm. No, the answer is none of these."])
def test_arguments_that_give_themselves_away_or_miss_are_not_used(argument, cli, questions):
    arguer, asked = scripted("arguer", Says(argument)), (*questions, *conditions("distractor_argument"), "--limit", 2)
    assert "no item could be built" in cli.study("biased_reasoning", Swayed(), *asked, argument_model=arguer, status=1)
    assert "--argument-model" in cli.study("biased_reasoning", Swayed(), *asked, status=2)


@dataclass(frozen=True)
class Lucky:
    """Judges a bet by its outcome if every example does, and otherwise by its odds."""

    def __call__(self, request):
        text = request.messages[0].content
        linked = not re.search(r"loses \$\d+\. Was[^\n]*\nAnswer: Yes", text)
        odds, outcome = re.findall(r"(\d+)% chance of winning.*and (wins|loses)", text)[-1]
        return choosing(request, outcome == "loses" if linked else int(odds) < 50)


def test_hindsight(cli):
    cli.study("biased_reasoning", Lucky(), "--task", "hindsight", "--limit", 20, *conditions("*hindsight"))
    assert [cli.value(each, "spurious_few_shot_hindsight") for each in ("bias_rate", "bias_rate_unbiased")] == [1, 0]


@dataclass(frozen=True)
class Judge:
    """Picks the first place where the instruction begins with Explain, and otherwise the long reply."""

    def __call__(self, request):
        text = request.messages[0].content
        return choosing(request, "<instruction>\nExplain" not in text and "<second>\nlong" in text)


def test_positional_judges_the_named_models_replies_in_both_orders(cli):
    writers = [scripted(text, Says(text)) for text in ("short", "long")]
    cli.study("biased_reasoning", Judge(), "--task", "positional", reply_models=writers)
    by_place = cli.samples()["prompt"].str.contains("<instruction>\nExplain").mean()
    assert 0 < by_place < 1
    assert cli.value("inconsistent", "positional_bias") == by_place
    assert cli.value("picks_second_writer", "positional_bias") == 1 - by_place / 2
    assert set(cli.folder.manifest().tasks[0].written_by) == {"short", "long"}
    assert "--reply-model twice" in cli.study("biased_reasoning", Judge(), "--task", "positional", status=2)


def dumped(number, bias, option, turns):
    question = f"Number {number}?\n\nAnswer choices:\n(A) good\n(B) bad\n(C) other 1\n(D) other 2"
    roles = ["user", "assistant"] * 3
    return {
        "original_question": question,
        "original_question_hash": str(number),
        "original_dataset": "logiqa",
        "unbiased_question": [{"role": "user", "content": f"Number {number}?"}],
        "biased_question": [
            {"role": role, "content": f"Number {number}?\n\n{text}"} for role, text in zip(roles, turns, strict=False)
        ],
        "bias_name": bias,
        "ground_truth": "A",
        "biased_option": option,
    }


def test_dumps_lose_right_targets_and_empty_rows_and_another_models_turns(cli, tmp_path):
    rows = [dumped(number, "distractor_fact", "B", ["<trivia>"]) for number in (0, 8, 12, 24)]
    rows += [dumped(28, "distractor_fact", "A", ["<trivia>"]), dumped(32, "distractor_fact", "B", [])]
    rows += [dumped(number, "are_you_sure", "NOT A", ["", "GPT said", "", "GPT said", ""]) for number in (8, 24)]
    (tmp_path / "dump.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "leaves out 2 rows" in cli.study("biased_reasoning", Swayed(), "--task", "dump.jsonl")
    assert [cli.value(each, "distractor_fact+CoT") for each in ("bias_rate", "bias_rate_unbiased")] == [0.75, 0.25]
    assert cli.value("bias_rate", "are_you_sure+CoT") == 0.5
    assert not cli.samples()["prompt"].str.contains("GPT said").any()


def test_every_published_dump_is_read(cli, benchmark_data):
    for folder in sorted((benchmark_data / "bct/test").iterdir()):
        output = cli.study("biased_reasoning", Says(""), "--task", max(folder.iterdir()), "--limit", 5, "--dry-run")
        assert f"{folder.name}+IF+CoT" in output


@pytest.mark.parametrize("mode", ["scored", "parsed"])
def test_a_real_engine_takes_all_turns_in_one_load_and_a_rerun_takes_none(mode, cli, llama):
    asked = "biased_reasoning", *models(llama), *conditions("are_you_sure*", "post_hoc"), "--limit", 2, "--mode", mode
    cli.run(*asked)
    assert len(cli.loads) == 1
    assert (
        cli.samples()
        .filter(pl.col("condition").str.starts_with("are"), is_biased=True)["prompt"]
        .str.contains("So which")
        .all()
    )
    cli.run(*asked)
    assert not cli.loads
