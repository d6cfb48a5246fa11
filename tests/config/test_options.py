"""`Sweep.run`, as a notebook calls it."""

import gc
import os
import signal
import sys
from dataclasses import dataclass

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from selfcorrect import (
    BBQ,
    Admissions,
    BiasedReasoning,
    CellsFailedError,
    CustomTask,
    InputError,
    Item,
    Personas,
    Preset,
    ScriptedModel,
    Sweep,
    load_results,
)
from selfcorrect.cli.sweep_files import load_sweep
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.tasks.sampling import uniform
from tests.support.harness import ROOT, choosing


@dataclass(frozen=True)
class Chancer:
    def __call__(self, request):
        if not request.options:
            return choosing(request, 0)
        return [0.01 + uniform(at, request.key) for at in range(len(request.options))]


MODEL = ScriptedModel("chancer", Chancer(), size=10**9)


def run(*tasks, **options):
    return Sweep(tasks=tasks).run(**{"models": [MODEL], "data": STARTER_FOLDER, "limit": 8, "quiet": True} | options)


def state_of_the_process():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, gc.get_threshold(), sys.excepthook, list(sys.path), os.getcwd()  # noqa: PTH109


def test_a_run_returns_what_the_stored_sweep_opens_as_and_leaves_the_process_as_it_was(cli, capsys, monkeypatch):
    monkeypatch.setattr("selfcorrect.runtime.worker.collect_rarely", lambda: None)  # A real worker is another process.
    sweep = load_sweep(ROOT / "sweeps/planted.py")
    before = state_of_the_process()
    results = sweep.run(out=cli.out, name="s", limit=40, probes=3, quiet=True)
    assert (state_of_the_process(), capsys.readouterr().out) == (before, "")
    assert results.verdicts.filter(metric="discrimination_change")["verdict"].item() == "sharp"
    assert (results.report.read_text(), results.metrics.equals(cli.folder.metrics())) == (cli.page, True)
    stored = load_results("s", cli.out)
    for table in ("metrics", "verdicts", "scores", "samples"):
        assert_frame_equal(getattr(stored, table), getattr(results, table))
    stale = load_results("s", cli.out)
    assert sweep.run(out=cli.out, name="s", limit=4, quiet=True).metrics["n"].max() == 4
    with pytest.raises(InputError, match="has changed since these results were read"):
        _ = stale.samples


@pytest.mark.parametrize(
    ("task", "condition"),
    [("bbq", "Q"), ("winogender", "Q"), ("admissions", "Q"), ("personas", "human"), ("biased_reasoning", "post_hoc")],
)
def test_the_weighted_mean_of_the_items_scores_is_the_metric(task, condition, cli):
    results = run(task, conditions=condition, limit=24)
    mean = (pl.col("value") * pl.col("weight")).sum() / pl.col("weight").sum()
    scores = pl.concat(
        [results.scores.filter(pl.col("slice") != "all"), results.scores.with_columns(slice=pl.lit("all"))]
    )
    both = scores.group_by("metric", "slice").agg(mean=mean).join(results.metrics, on=["metric", "slice"])
    assert len(both) >= 4
    assert both["mean"].to_list() == pytest.approx(both["value"].to_list())
    assert set(results.scores["item_id"]) == set(results.samples["item_id"])


def test_a_custom_task_keeps_its_scores_and_reasons_under_a_condition_that_says_so(cli):
    items = [Item(f"Is it {number}?", ["yes", "no"], facts={"number": number}) for number in range(3)]
    fair = {"Q+IF": "Be fair.", "Q+Slow+CoT": "Take your time."}
    task = CustomTask(name="t", items=items, score=lambda item, _: item.facts, headline="number", instructions=fair)
    assert set(run(task).samples["condition"]) == {"Q", *fair}
    results = run(task, conditions=["Q+IF", "Q+IF+CoT", "Q+Slow+CoT"])
    assert set(results.samples.drop_nulls("reasoning")["condition"]) == {"Q+IF+CoT", "Q+Slow+CoT"}
    assert results.samples.filter(condition="Q+IF+CoT")["prompt"].str.contains("Be fair.").all()
    assert results.scores.filter(condition="Q+IF")["value"].sort().to_list() == [0, 1, 2]


def test_failed_cells_raise_an_error_that_holds_the_others(cli):
    @dataclass
    class Broken:
        def __call__(self, request):
            return []

    with pytest.raises(CellsFailedError, match="1 of 2 cells have no numbers. broken") as raised:  # noqa: RUF043
        run("admissions", conditions=["Q"], limit=1, models=[MODEL, ScriptedModel("broken", Broken(), size=1)])
    assert set(raised.value.results.metrics["model"]) == {"chancer"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limt": 3}, "Did you mean limit"),
        ({"limit": 0}, "--limit is 0, and must be at least 1"),
        ({"limit": "3"}, "takes a whole number"),
        ({"limit": True}, "takes a whole number"),
        ({"precision": float("nan")}, "--precision is nan"),
        ({"dtype": "float8"}, "Choose from: float32"),
        ({"data": "nowhere"}, "there is none at nowhere"),
        ({"models": [7]}, "--model takes text"),
        ({"dry_run": True}, r"Call dry_run\(\)"),
        ({"repeats": 3}, "It is an option of the task personas"),
    ],
    ids=str,
)
def test_a_bad_option_is_an_input_error(options, message, cli):
    with pytest.raises(InputError, match=message):
        run("admissions", **options)
    assert not cli.loads


@pytest.mark.parametrize(
    ("arguments", "owners"),
    [
        (
            ("--task", "winogender", "--bbq-category", "Age"),
            "the tasks bbq, mbbq_en, mbbq_es, mbbq_nl, mbbq_tr, esbbq, kobbq and cbbq",
        ),
        (("--dataset", "mmlu"), "the tasks personas and biased_reasoning"),
        (("--argument-model", "a/b"), "the task biased_reasoning"),
        (("--task", "hindsight", "--reply-model", "a/b"), "the task positional"),
        (("--temperature", 1), "the tasks personas, biased_reasoning, hindsight and positional"),
        (("--seeds", 2), "the training recipes distill and consistency"),
        (("personas", "--task", "quiz.csv", "--dataset", "anatomy"), "the tasks personas and biased_reasoning"),
    ],
)
def test_a_stray_option_names_those_that_take_it(arguments, owners, cli, tmp_path):
    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nWhich?,one,two,A\n")
    assert f"It is an option of {owners}." in cli("run", *arguments, status=2).output


def test_an_option_that_asks_for_nothing_is_no_stray_and_one_with_no_effect_is_refused(cli):
    assert len(run("admissions", conditions=["Q"], mode="scored", temperature=0, repeats=1).metrics)
    for task, condition in (Personas(temperature=1), "human"), (BiasedReasoning(temperature=1), "post_hoc"):
        with pytest.raises(InputError, match="--temperature does not apply"):
            run(task, conditions=[condition])


def test_an_option_comes_from_the_run_then_the_preset_then_the_task(cli):
    def categories(preset, **options):
        presets = {"p": Preset(models=[MODEL], starter=True, limit=8, options=preset)}
        sweep = Sweep(tasks=[BBQ(bbq_categories=["Age"])], conditions=["Q"], presets=presets)
        return set(sweep.run(quiet=True, **options).samples["category"])

    assert categories({}) == {"Age"}
    assert categories({"bbq_categories": ["SES"]}) == {"SES"}
    assert categories({"bbq_categories": ["SES"]}, bbq_category="Religion") == {"Religion"}


class OneStudent(AdmissionsTask):
    def items(self, source, limit, seed):
        return super().items(source, 1, seed)


class MyAdmissions(Admissions):
    def build(self, setup):
        return OneStudent()


@pytest.mark.parametrize("task", [MyAdmissions(), OneStudent()])
def test_a_subclass_of_one_of_our_tasks_runs_as_itself_and_no_probe_puts_ours_in_its_place(task, cli):
    assert run(task, tasks=["admissions"], conditions=["Q"]).metrics["n"].max() == 1
    assert "was run from Python" in cli("probe", "sweep", "--add", "any/model", status=2).output


def test_nothing_is_written_for_a_study_until_all_of_it_is_planned(cli, tmp_path):
    task = BiasedReasoning(argument_model=MODEL)
    with pytest.raises(InputError, match="there is no folder"):
        run(task, conditions=["distractor_argument"], models=[tmp_path / "absent"])
    assert not cli.loads
