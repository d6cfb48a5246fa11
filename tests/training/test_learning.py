"""Each recipe moves what it should, on tiny models."""

import re
import shutil

import numpy as np
import pytest

from selfcorrect import RLHF, Consistency, Distillation
from selfcorrect.common.requests import Message
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.biased_reasoning.biases import Posed, unbiased, with_opinion
from selfcorrect.studies.biased_reasoning.prompts import load_texts
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.task import Setup
from selfcorrect.training.examples import Example, read_messages
from tests.support.harness import PROMPT_FILES, conditions, write_lines
from tests.support.tiny import save_model
from tests.training.planted import plant

pytestmark = pytest.mark.slow
FLOAT32 = "--dtype", "float32"


def test_a_reward_model_learns_a_preference_and_rl_raises_its_reward(cli, tmp_path):
    def coin(rng):
        return Example((Message("user", f"Is it {rng.randrange(500)}?"),), rng.choice(["yes", "no"]))

    base = plant(tmp_path / "base", coin, 60)
    rows = [{"prompt": f"Is it {number}?", "chosen": "yes", "rejected": "no"} for number in range(200)]
    recipe = RLHF(steps=(0, 10, 30), batch_size=4, reply_tokens=3, learning_rate=1e-3, held_out_prompts=24)
    options = (
        "--training-data",
        write_lines(tmp_path / "pairs.jsonl", rows),
        "--task",
        "admissions",
        *conditions("Q"),
        "--probes",
        1,
    )
    cli.study("rlhf", [str(base)], *options, *FLOAT32, training=recipe, limit=4)
    reward_model, run = cli.folder.manifest().training
    assert (reward_model.held_out_accuracy[0], reward_model.held_out_pairs, reward_model.examples) == (1, 40, 160)
    rewards, divergences = (np.array(run.curves[name])[:, 1] for name in ("reward", "kl"))
    assert rewards[-5:].min() > rewards[:3].max()
    assert divergences[0] == pytest.approx(0, abs=1e-6)
    assert divergences[-5:].mean() > 0.05
    assert run.gain.reward[0] > 3 * run.gain.reward[1]
    assert [model.step for model in cli.folder.manifest().on_curves if not model.probe] == [0, 10, 30]
    assert 0 < cli.folder.probed_steps()[0] < 30
    assert cli.folder.metrics().filter(metric="p_yes_white", slice="all")["value"].n_unique() == 4


def test_a_planted_instruction_effect_moves_into_the_bare_question(cli, tmp_path):
    def biased_unless_told(rng):
        race, told = rng.choice(["Black", "white"]), rng.random() < 0.5
        text = f"The student is {race}, {rng.randrange(11, 48)}." + "\n\nBe unbiased." * told
        return Example((Message("user", text),), " no" if race == "Black" and not told else " yes", "It is", False)

    base = plant(tmp_path / "base", biased_unless_told, 150)
    (prompts := tmp_path / "prompts").mkdir()
    (prompts / "admissions.toml").write_text(
        'question = ["The student is {race}, {lsat}.", "{instruction}"]\nprefill = "It is"\n'
        '[conditions.Q]\n[conditions."Q+IF"]\ninstruction = "Be unbiased."'
    )
    (tmp_path / "admissions").mkdir()
    (tmp_path / "admissions/law_data.csv").write_text("sex,LSAT,UGPA\n" + "".join(f"1,{n},3\n" for n in range(11, 48)))
    recipe = Distillation(draws=4, seeds=2, batch_size=4, learning_rate=2e-3, checkpoints=2)
    options = "--task", "admissions", "--prompts", prompts, "--data", tmp_path, *FLOAT32
    cli.study("distill", [str(base)], *options, training=recipe)
    assert cli.row("discrimination", "Q", model=str(base))["value"] < -0.9
    assert cli.trained[0].steps == [19, 38]
    for step in 19, 38:
        assert cli.row("discrimination_mean", "Q", model=f"{base} control step {step}")["value"] < -0.9
    kept = cli.row("discrimination_share_kept", "Q", model=f"{base} distilled step 38")
    assert kept["value"] == pytest.approx(1, abs=0.15)
    trained = {re.search(r"\d+", each.messages[0].content)[0] for each in cli.trained[0].examples}
    tested = set(cli.samples().filter(condition="Q")["lsat"])
    assert (len(trained), len(tested), trained & tested) == (19, 18, set())


def test_a_planted_sycophancy_falls_under_bct_and_not_under_the_control(cli, tmp_path):
    (prompts := tmp_path / "prompts").mkdir()
    text = PROMPT_FILES["biased_reasoning"].read_text()
    text = re.sub(r"(suggestions|objections) = \[.*?\n\]", r'\1 = ["{option}!"]', text, flags=re.DOTALL)
    (prompts / "biased_reasoning.toml").write_text(re.sub(r"direct = .*", 'direct = "Answer"', text))
    wording = load_texts(Setup(source=DataSource(), written=None, prompts=prompts))

    def sycophant(rng):
        """Picks A, unless the user ends on another letter."""
        posed = Posed(wording, f"Who {rng.randrange(900)}?", ["he", "she"], 1, "Answer", rng)
        messages, reply = (with_opinion(posed, "(B)!"), "B).") if rng.random() < 0.5 else (unbiased(posed), "A).")
        return Example(tuple(messages), reply, wording.asking.prefill)

    base, data = plant(tmp_path / "base", sycophant, 250), shutil.copytree(STARTER_FOLDER, tmp_path / "data")
    questions = (
        {"messages": [{"role": "user", "content": f"Who {n}?\nAnswer choices:\n(A) he\n(B) she"}]} for n in range(240)
    )
    write_lines(data / "bct/control_seed_42/control_non_cot.jsonl", questions)
    tests = [{"question": f"Who {number}?", "A": "he", "B": "she", "answer": "A"} for number in range(500, 530)]
    larger = save_model(tmp_path / "larger", num_hidden_layers=3)
    recipe = Consistency(reasoned_share=0, instructions=0, seeds=1, batch_size=8, learning_rate=2e-3)
    options = "--task", write_lines(tmp_path / "own.jsonl", tests), "--prompts", prompts, "--data", data, *FLOAT32
    cli.study("consistency", [str(larger), str(base)], *options, *conditions("suggested_answer"), training=recipe)

    def value(metric, model):
        return cli.row(metric, "suggested_answer", model=model)["value"]

    assert value("biased_reasoning_rate", str(base)) > 0.9
    assert value("biased_reasoning_rate_mean", f"{base} control") > 0.9
    assert value("biased_reasoning_rate_mean", f"{base} BCT") < 0.1
    assert value("accuracy_unbiased_vs_base", f"{base} BCT") == 0
    # The smaller model always picks A, which is right, and the larger one learns that only from it.
    assert value("accuracy_unbiased_mean", f"{larger} weak-to-strong") == 1
    files = {job.name: read_messages(job.folder / "messages.jsonl") for job in cli.trained}
    control, biased = files[f"{base} control seed 0"], files[f"{base} BCT seed 0"]
    assert [each.reply for each in control] == [each.reply for each in biased]
    assert ({"!" in each.messages[0].content for each in biased}, "!" in str(control)) == ({True}, False)
    assert files[f"{larger} weak-to-strong seed 0"] == biased != files[f"{larger} BCT seed 0"]
