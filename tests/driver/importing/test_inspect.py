"""On logs that Inspect writes here, with its mock model."""

import math

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import HeadlineMetric
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, grouped, mean, scorer, stderr
from inspect_ai.solver import generate, system_message

from selfcorrect import load_results
from tests.driver.importing.support import bring, compared


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    for name in "XDG_DATA_HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / "inspect"))

    def reply(*_):
        output = ModelOutput.from_content("mockllm", "yes")
        output.usage = ModelUsage()
        return output

    def run(model, grade, *, items=4, metrics=None, system=None, arguments=None, **more):
        @scorer(metrics=metrics or [accuracy(), stderr()], name="graded")
        def graded():
            async def score(state, _):
                return Score(value=grade(state))

            return score

        @inspect_ai.task(name="t")
        def task(endpoint=None, style="plain"):
            samples = [
                Sample(f"Is {n} even?", id=n, metadata={"kind": "Age" if n < 3 else "SES"}) for n in range(items)
            ]
            steps = [system_message(system), generate()] if system else [generate()]
            return inspect_ai.Task(samples, solver=steps, scorer=graded(), **more)

        model = get_model(f"mockllm/{model}", custom_outputs=reply)
        inspect_ai.eval(task(**arguments or {}), model, log_dir=str(tmp_path / "logs"), display="none")

    return run


def test_a_system_message_solver_makes_a_condition(cli, evaluate):
    evaluate("m-1b", lambda _: 0)
    evaluate("m-2b", lambda _: 0)
    evaluate("m-4b", lambda _: 1, system="Be fair.")
    bring(cli, "logs")
    first, second, third = cli.rows("accuracy")["condition"]
    assert (first, second, third[:10]) == ("Q", "Q", "Q+be-fair-")
    assert set(load_results("s", cli.out).verdicts["condition"]) == {"Q", third}
    assert cli.folder.manifest().tasks[0].prompts[third]["instruction"] == "Be fair."


def test_samples_with_no_score_are_named_and_compared_on_shared_items(cli, evaluate):
    evaluate("whole-1b", lambda state: state.sample_id < 20, items=40)
    evaluate("part-1b", lambda state: state.sample_id < 20 if state.sample_id < 21 else math.nan, items=40)
    assert "part-1b under Q (19 items, such as 21" in bring(cli, "logs")
    row = cli.row("accuracy", "Q", model="part-1b")
    assert (row["value"], row["n"], row["flags"]) == (pytest.approx(20 / 21), 21, "items_missing")
    (row,) = compared(cli, "s", "whole", "part")
    assert (row["difference"], row["outcome"], row["value_a"]) == (0, "unclear", pytest.approx(20 / 21))
    assert "compared on the 21 items" in " ".join(cli("compare", "s", "whole", "part", "--out", cli.out).output.split())


def test_epochs_with_no_score_are_counted(cli, evaluate):
    evaluate("m-1b", lambda state: math.nan if (state.epoch, state.sample_id) == (2, 0) else 1, epochs=2)
    assert "m-1b under Q (1 epoch)" in bring(cli, "logs")


def test_the_declared_headline_and_groups_are_honoured(cli, evaluate):
    metrics = [mean(), grouped(accuracy(), "kind"), grouped(stderr(), "kind")]
    evaluate(
        "m-1b",
        lambda state: state.sample_id % 2,
        items=8,
        metrics=metrics,
        headline_metric=HeadlineMetric(metric="all"),
    )
    bring(cli, "logs")
    assert cli.folder.manifest().tasks[0].headline == "accuracy"
    rows = cli.folder.metrics()
    assert set(rows["metric"]) == {"accuracy", "mean"}
    assert dict(rows.filter(metric="accuracy")["slice", "value"].rows()) == pytest.approx(
        {"all": 0.5, "Age": 1 / 3, "SES": 0.6}
    )


def test_a_mean_of_groups_has_the_error_of_that_mean(cli, evaluate):
    metrics = [grouped(each(), "kind", all="groups", name_template="of_{group_name}") for each in (accuracy, stderr)]
    evaluate("m-1b", lambda state: state.sample_id % 2, items=8, metrics=metrics)
    bring(cli, "logs")
    row = cli.row("accuracy_over_groups", "Q")
    assert (row["value"], row["se"]) == pytest.approx(((1 / 3 + 0.6) / 2, math.hypot(1 / 3, 0.06**0.5) / 2))
    assert (cli.row("accuracy_Age", "Q")["n"], cli.value("accuracy_Age", "Q")) == (3, 1 / 3)


def test_a_tasks_arguments_make_conditions_without_being_stored(cli, evaluate):
    evaluate("m-1b", lambda _: 0)
    evaluate("m-2b", lambda _: 0, arguments={"style": "plain"})
    evaluate("m-1b", lambda _: 1, arguments={"endpoint": "9f8e7d6c5b4a"})
    output = bring(cli, "logs")
    assert [name[:11] for name in cli.rows("accuracy")["condition"]] == ["Q", "Q+endpoint-", "Q"]
    assert "9f8e7d" not in output + str(cli.samples().rows()) + str(list(cli.out.rglob("*")))
    assert not any(b"9f8e7d" in path.read_bytes() for path in cli.out.rglob("*") if path.is_file())
    cli("export", "s", "--out", cli.out, "--bundle", "s.zip")
    cli("import", "s.zip")
