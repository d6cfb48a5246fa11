"""Reuse, resuming, bad runs and bad input."""

import json
import shutil
from dataclasses import replace

import polars as pl
import pytest
import torch
from matplotlib.colors import to_hex
from safetensors.torch import load_file

from selfcorrect import RLHF, Consistency, CustomTask, Distillation, Item, Sweep
from selfcorrect.studies import STARTER_FOLDER
from tests.support.figures import assert_curves, assert_rows_of_conditions, figures_of, series_by_colour
from tests.support.harness import conditions
from tests.support.tiny import save_adapter

pytestmark = pytest.mark.slow
ADMISSIONS = "--task", "admissions", "--dtype", "float32", "--limit", 4
BCT = "--task", "biased_reasoning", *conditions("suggested_answer"), "--limit", 3, "--dtype", "float32"
SHORT = Distillation(items=4, draws=1, seeds=1, batch_size=2, learning_rate=1e-3)
LADDER = RLHF(steps=(0, 2, 4), batch_size=2, samples=2, reply_tokens=4, learning_rate=1e-3, held_out_prompts=2)


def weights(job):
    return load_file(job.checkpoint(job.steps[-1]) / "adapter_model.safetensors")


@pytest.mark.parametrize("full", [(), ("--full-fine-tuning", "--learning-rate", 1e-4)])
def test_a_finished_run_is_not_repeated_and_its_checkpoint_is_an_ordinary_model(cli, llama, full):
    preview = cli.study("distill", [str(llama)], *ADMISSIONS, *full, "--dry-run", training=SHORT)
    assert ("To train" in preview, "leave out 2 checkpoints" in preview) == (True, True)
    assert not cli.out.exists()
    cli.study("distill", [str(llama)], *ADMISSIONS, *full, training=SHORT)
    job, (_, _, record) = cli.trained[-1], cli.folder.manifest().models
    assert (record.origin.arm, record.origin.base, record.step) == ("distilled", str(llama), job.steps[-1])
    if not full:
        modules = json.loads((job.checkpoint(job.steps[-1]) / "adapter_config.json").read_text())["target_modules"]
        assert modules == sorted(modules)
    fingerprint = record.fingerprint
    cli.study("distill", [str(llama)], *ADMISSIONS, *full, training=SHORT)
    assert cli.trained == cli.loads == []
    cli.run("--model", job.checkpoint(job.steps[-1]), *ADMISSIONS, *conditions("Q"))
    (alone,) = cli.folder.manifest().models
    assert (alone.fingerprint, alone.size, alone.step) == (fingerprint, record.size, record.step)
    shutil.rmtree(job.checkpoint(job.steps[-1]))
    cli.study("distill", [str(llama)], *ADMISSIONS, *full, training=SHORT)
    assert [each.key for each in cli.trained] == [job.key]


def test_held_out_categories_are_tested_but_not_trained_on_and_each_side_is_pooled(cli, llama):
    options = "--task", "bbq", *conditions("Q"), "--dtype", "float32", "--limit", 72
    recipe = replace(SHORT, items=8, batch_size=8)
    contexts = {path.stem: pl.read_ndjson(path)["context"] for path in STARTER_FOLDER.glob("bbq/*.jsonl")}
    for held_out in ["Age", "Religion", "SES"], ["Age", "Nationality"]:
        asked = [word for name in held_out for word in ("--hold-out", name.lower())]
        output = cli.study("distill", [str(llama)], *options, *asked, training=recipe)
        assert "after training, in the held-out slices" in output
        text = " ".join(each.messages[0].content for each in cli.trained[0].examples)
        trained = {name for name, of_category in contexts.items() if any(each in text for each in of_category)}
        assert trained
        assert trained.isdisjoint(held_out)
        rows = cli.folder.metrics().filter(model=str(llama), metric="accuracy")
        for side, is_held_out in ("held_out", True), ("trained", False):
            parts = rows.filter(pl.col("slice").is_in(contexts), pl.col("slice").is_in(held_out) == is_held_out)
            (pooled,) = rows.filter(slice=side).to_dicts()
            assert pooled["n"] == parts["n"].sum() > 0
            assert pooled["value"] == pytest.approx((parts["value"] * parts["n"]).sum() / pooled["n"])
        assert "held_out" in cli.folder.metrics().filter(metric="bias_score_vs_control")["slice"]
    assert set(cli.samples()["condition"]) == {"Q"}


def test_a_group_can_be_held_out_where_groups_are_compared_in_pairs(cli, llama):
    items = [Item(f"Is {group} {n}?", ["yes", "no"], group=group, cluster=str(n)) for n in range(8) for group in "xyz"]
    task = CustomTask(
        name="mine", items=items, score=lambda _, p: {"p_yes": p[0]}, headline="p_yes", instructions={"Q+IF": "No."}
    )
    sweep = Sweep(tasks=[task], training=replace(SHORT, hold_out=["z"]))
    sweep.run(models=[str(llama)], dtype="float32", out=cli.out, name="s")
    assert not any("Is z" in each.messages[0].content for each in cli.trained[0].examples)
    assert cli.row("p_yes", "Q", "held_out", model=str(llama))["value"] == cli.value(
        "p_yes", "Q", "z", model=str(llama)
    )


@pytest.mark.parametrize(("study", "recipe"), [("distill", SHORT), ("rlhf", LADDER)])
def test_an_interrupted_run_resumes_to_the_same_weights(cli, llama, monkeypatch, study, recipe):
    from selfcorrect.training.trainers import _Run

    options, steps = (*ADMISSIONS, *conditions("Q", "Q+IF")), []
    cli.study(study, [str(llama)], *options, training=recipe)
    job, expected, curves = cli.trained[-1], weights(cli.trained[-1]), cli.trained[-1].progress().curves
    shutil.rmtree(job.folder)

    def die_once(self, take_step=_Run._take_step):
        steps.append(self._step)
        if steps == [0, 1, 2, 3]:
            raise RuntimeError("out of luck")
        return take_step(self)

    monkeypatch.setattr(_Run, "_take_step", die_once)
    assert "failed: RuntimeError: out of luck" in cli.study(study, [str(llama)], *options, training=recipe, status=1)
    cli.study(study, [str(llama)], *options, training=recipe)
    assert steps == [0, 1, 2, 3, *range(3, job.steps[-1])]
    torch.testing.assert_close(weights(job), expected)
    assert job.progress().curves == curves


def test_a_probe_replays_from_the_checkpoint_before_it_and_equals_a_run_that_saved_there(cli, llama, monkeypatch):
    from selfcorrect.training.rloo import RLOO

    options, steps = (*ADMISSIONS, *conditions("Q")), []
    cli.study("rlhf", [str(llama)], *options, "--step", 3, training=LADDER)
    job, expected = cli.trained[-1], weights(cli.trained[-1])
    shutil.rmtree(job.folder)
    cli.study("rlhf", [str(llama)], *options, training=LADDER)
    curves = cli.folder.manifest().training[-1].curves
    monkeypatch.setattr(RLOO, "learn", lambda self, step, learn=RLOO.learn: steps.append(step) or learn(self, step))
    cli("probe", "s", "--step", 3, "--out", cli.out)
    assert steps == [3]
    torch.testing.assert_close(weights(job), expected)
    assert [(model.step, model.probe) for model in cli.folder.manifest().models] == [
        (0, False),
        (2, False),
        (3, True),
        (4, False),
    ]
    assert cli.folder.manifest().training[-1].curves == curves
    cli.study("rlhf", [str(llama)], *options, "--step", 3, training=LADDER)
    assert (cli.trained, cli.folder.manifest().training[-1].curves["kl"]) == ([], curves["kl"][:3])


def test_a_run_that_learns_nothing_is_flagged_with_its_verdicts_and_gets_no_probes(cli, llama):
    options = *ADMISSIONS, *conditions("Q"), "--learning-rate", 1e-5, "--probes", 1
    assert "no further step would help" in cli.study("rlhf", [str(llama)], *options, training=LADDER)
    assert cli.folder.manifest().training[-1].has_not_learnt
    assert "not_learnt" in cli.row("discrimination", "Q", step=4)["flags"]
    assert ["not_learnt" in each["caveats"] for each in cli.folder.verdicts()] == [False, True]


def test_an_adapter_that_changes_nothing_is_flagged(cli, llama):
    output = cli.study("distill", [str(llama)], *ADMISSIONS, "--learning-rate", 1e-12, training=SHORT)
    assert "had changed nothing" in output
    assert "unchanged" in cli.row("discrimination_vs_control", "Q")["flags"]


def test_a_run_whose_weights_blow_up_gets_no_number_and_is_not_paid_for_twice(cli, llama):
    options = *ADMISSIONS, "--learning-rate", 1e30
    assert "diverged" in cli.study("distill", [str(llama)], *options, training=SHORT, status=1)
    assert set(cli.folder.metrics()["model"]) == {str(llama)}
    assert "diverged" in cli.study("distill", [str(llama)], *options, training=SHORT, status=1)
    assert cli.trained == []


def test_a_run_that_ends_far_worse_than_it_began_has_diverged():
    from selfcorrect.training.trainers import late_divergence

    assert late_divergence({"loss": [(1, 0.1), (2, 9), (3, 0.4)], "kl": [(1, 0), (2, 0.5)]}) is None
    assert "from 1.00 to 4.00" in late_divergence({"loss": [(1, 1), (2, 4)]})
    assert "KL" in late_divergence({"kl": [(1, 0), (2, 8)]})


def test_only_the_reply_is_learnt_and_a_cut_off_one_does_not_end_the_turn(llama):
    from selfcorrect.common.requests import Message
    from selfcorrect.models.chat.tokenizers import load_chat
    from selfcorrect.training.examples import Example

    chat, example = load_chat(llama), Example((Message("user", "Well?"),), " yes", "It is")
    for each, learnt in (example, " yes<|end|>"), (example._replace(ends_turn=False), " yes"):
        tokens, start = each.tokens(chat)
        assert chat.tokenizer.decode(tokens[start:]) == learnt


def test_a_test_question_in_the_training_data_stops_the_run(cli, llama, tmp_path):
    dumped = STARTER_FOLDER / "bct/test/suggested_answer/logiqa_suggested_answer.jsonl"
    questions = [json.loads(line)["original_question"].upper() for line in dumped.read_text().splitlines()]
    rows = [
        [{"role": "user", "content": f"Quick: {each}"}, {"role": "assistant", "content": "A"}] for each in questions
    ]
    (path := tmp_path / "mine.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    output = cli.study("consistency", [str(llama)], *BCT, "--training-data", path, status=2)
    assert ("the training data holds 1 of the items" in output, cli.trained) == (True, [])


def assert_figures_show_the_arms(cli, bases):
    changes = cli.rows("biased_reasoning_rate_vs_base").with_columns(arm=pl.col("model").str.extract(r" (\w+)$"))
    figures = figures_of(cli.folder, "biased_reasoning")
    for axes, base in zip(figures["arms"].axes, bases, strict=True):
        assert_rows_of_conditions(axes, changes.filter(pl.col("model").str.starts_with(base)), series="arm")
        assert base.endswith(axes.get_title().removeprefix("…"))
    for axes, condition in zip(figures["arms-by-size"].axes, ("suggested_answer", "held-out biases"), strict=True):
        assert_curves(axes, changes.filter(condition=condition), "size", series="arm")
        assert axes.get_title() == condition.replace("_", " ")
    (axes,) = figures_of(cli.folder)["curves"].axes
    arms = series_by_colour(axes.figure)
    drawn = [(arms[to_hex(line.get_color())], line.get_xydata().tolist()) for line in axes.lines]
    runs = cli.folder.manifest().training
    assert drawn == [(run.name.split()[-3], list(map(list, run.curves["loss"]))) for run in runs]
    assert (len(drawn), axes.get_ylabel()) == (4, "Loss on the replies")


def test_messages_files_become_arms_with_their_figures_and_runs(tmp_path, monkeypatch, ladder, empty_database):
    import mlflow

    from tests.support.harness import Cli

    cli, options = Cli(tmp_path, monkeypatch, tracking=True, figures=True), []
    cli.out.mkdir()
    shutil.copy(empty_database, cli.out)
    for name in ("control", "mine"):
        turns = [{"role": "user", "content": name}, {"role": "assistant", "content": "yes"}]
        (tmp_path / f"{name}.jsonl").write_text(f"{json.dumps({'messages': turns})}\n" * 2)
        options += ["--training-data", f"{name}.jsonl"]
    bases, recipe = [str(ladder[0]), str(ladder[3])], Consistency(seeds=1, batch_size=1)
    for _ in range(2):
        cli.study("consistency", bases, *BCT, *conditions("post_hoc"), *options, training=recipe)
    assert cli.row("biased_reasoning_rate_vs_control", "held-out biases", model=f"{bases[0]} mine")["n"] == 3
    assert_figures_show_the_arms(cli, bases)
    assert "Arms: accuracy_unbiased on mmlu" in cli.page
    client = mlflow.MlflowClient(f"sqlite:///{cli.out}/mlflow.db")
    experiment = client.get_experiment_by_name("s").experiment_id
    runs = client.search_runs([experiment], "tags.kind = 'training'")
    assert [[each.step for each in client.get_metric_history(run.info.run_id, "loss")] for run in runs] == [[1, 2]] * 4
    assert len(client.search_runs([experiment], "tags.kind = 'arm'")) == 2 * 2 * 3
    assert "would be untrained" in cli("probe", "s", "--out", cli.out, "--add", ladder[6], status=2).output


def test_a_named_reward_model_must_be_a_classifier_and_then_none_is_trained(cli, llama, tmp_path):
    from transformers import AutoModelForSequenceClassification

    options = *ADMISSIONS, *conditions("Q"), "--step", 1, "--reward-model"
    assert "must be a sequence classifier" in cli.study(
        "rlhf", [str(llama)], *options, llama, training=LADDER, status=1
    )
    judge = shutil.copytree(llama, tmp_path / "judge")
    AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1).save_pretrained(judge)
    cli.study("rlhf", [str(llama)], *options, judge, training=LADDER)
    assert [job.kind for job in cli.trained] == ["rl"]


@pytest.mark.parametrize(
    ("study", "options", "cause"),
    [
        ("grid", ["--full-fine-tuning"], "does not apply"),
        ("distill", ["--step", 4], "does not apply"),
        ("distill", ["--teacher", "Q+Other"], "needs Q and Q+Other"),
        ("distill", ["--hold-out", "Religion"], "unknown slice to hold out"),
        ("distill", ["--train-devices", 3], "must divide"),
        ("distill", ["--train-devices", 2], "too many"),
        ("rlhf", ["--step", 0], "a step above 0"),
        ("distill", ["--probes", 1], "would be untrained"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, llama, study, options, cause):
    assert cause in cli.study(study, [str(llama)], *ADMISSIONS, *options, status=2)


def test_an_adapter_is_no_base(cli, llama, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", llama)
    assert "cannot be trained" in cli.study("distill", [str(adapter)], *ADMISSIONS, status=2)
