import json
import shlex
import shutil

import numpy as np
import pytest

from selfcorrect.analysis.estimates.intervals import NUM_DRAWS, Estimate
from selfcorrect.analysis.estimates.seeds import over_seeds
from selfcorrect.analysis.verdicts.made_sizes import EXPERIMENT_NOTICE
from selfcorrect.forecast import chances, hardware
from selfcorrect.forecast.arms import interval_width
from selfcorrect.forecast.timing import DeviceRates
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.training.recipes import ArmScatter
from tests.support.chat_server import ChatServer
from tests.support.harness import FEW, ROOT, conditions, models
from tests.support.tiny import save_adapter

ADMISSIONS = "--task", "admissions", "--data", STARTER_FOLDER
SCORED = *ADMISSIONS, *conditions("Q", "Q+IF")


@pytest.fixture(autouse=True)
def _few_draws_and_no_timing(monkeypatch):
    monkeypatch.setattr(chances, "DRAWS", 4)
    monkeypatch.setattr(hardware, "time_device", lambda *_, **__: DeviceRates(1e11, 1e11, 1e10))


def plan(cli, *arguments, on="h200"):
    return json.loads(cli("plan", *arguments, "--out", cli.out, "--hardware", on, "--json").output)


def again(cli, command, **where):
    assert command.startswith("selfcorrect run ")
    return plan(cli, *shlex.split(command)[2:], **where)


def test_models_out_of_reach_are_priced_at_their_stated_sizes_and_nothing_is_written(cli):
    found = plan(cli, "--preset", "qwen2.5", *SCORED, on="2xH200")
    assert [each["is_stated"] for each in found["sizes"]] == [True] * 7
    assert any("7 models could not be looked up" in note for note in found["notes"])
    hours = [each["hours"] for each in found["sizes"]]
    assert hours == sorted(hours)
    assert found["gpu_hours"] == 2 * found["hours"] > 2 * sum(hours)
    assert found["download_bytes"] == pytest.approx(2 * 133e9, rel=0.01)
    assert (found["dtype"], cli.out.exists(), cli.loads) == ("float16", False, [])
    (curve,) = found["curves"]
    assert (curve["chances"]["sharp"], curve["chances"]["bracket"]) == (0, 1)
    assert "14.8B and 32.8B" in found["obstacles"][0]
    assert any(each["sharp"] > 0.5 and each["command"] is None for each in found["changes"])


def test_only_published_sizes_are_offered_and_making_one_is_called_an_experiment(cli):
    asked = "--preset", "qwen2.5", *SCORED
    found = plan(cli, *asked, "--budget", 1000, on="2xH200")
    (sharp,) = (each for each in found["changes"] if each["sharp"])
    assert sharp["change"].startswith("Add a published model of about 28.7B")
    assert found["within_budget"]["sharp"] == 0
    assert "--make" not in json.dumps(found)
    output = cli("plan", *asked, "--hardware", "2xH200").output
    assert output.index("a published model of about") < output.index(EXPERIMENT_NOTICE)


def test_chances_that_rest_on_made_sizes_say_so_and_give_those_without_them(cli):
    found = plan(cli, "--preset", "qwen2.5", *SCORED, "--probes", 2, "--make-probes", "--budget", 1000, on="2xH200")
    assert found["as_asked"]["sharp"] > 0
    assert "--make-probes" in found["within_budget"]["command"]
    assert EXPERIMENT_NOTICE in found["notes"][0]
    assert "assumes that the made sizes pass" in found["notes"][1]
    assert found["notes"][1].endswith("bracket 100%, sharp 0%.")


def test_a_sibling_from_another_preset_is_offered_by_name(cli):
    without_32b = models(*(f"Qwen/Qwen2.5-{size}B-Instruct" for size in (0.5, 1.5, 3, 7, 14)))
    changes = plan(cli, *without_32b, *SCORED, on="2xH200")["changes"]
    assert any("Add Qwen/Qwen2.5-32B-Instruct" in each["change"] and each["command"] for each in changes)


def test_model_that_does_not_fit_is_named_and_counts_for_nothing(cli):
    output = cli("plan", "--preset", "qwen2.5", *SCORED, "--hardware", "H100").output
    assert "The hours and chances leave out Qwen/Qwen2.5-72B-Instruct: its 145 GB" in output
    assert "Weights to download: 121 GB" in output
    assert "not been run on a GPU" in output


def test_only_what_is_not_stored_is_priced(cli, llama):
    grid = *FEW, *models(llama), "--name", "s", "--task", "winogender"
    before = plan(cli, *grid, *conditions("Q", "Q+IF"), on="cpu")
    cli.run(*grid, *conditions("Q"))
    after = plan(cli, *grid, *conditions("Q", "Q+IF"), on="cpu")
    assert (before["requests"], after["requests"]) == (96, 48)
    assert before["hours"] > after["hours"] > 0
    assert plan(cli, *grid, *conditions("Q"), on="cpu")["hours"] == 0


def test_budget_drops_steps_and_its_command_costs_what_it_said(cli):
    whole = plan(cli, "--preset", "olmo2", *SCORED)
    assert [len(each["models"]) for each in whole["sizes"]] == [14, 7, 14, 18]
    assert whole["least_disk_bytes"] == pytest.approx(64.5e9, rel=0.01)
    chosen = plan(cli, "--preset", "olmo2", *SCORED, "--budget", whole["hours"] / 4)["within_budget"]
    pasted = again(cli, chosen["command"])
    assert pasted["hours"] == pytest.approx(chosen["hours"])
    assert pasted["hours"] <= whole["hours"] / 4
    assert [each["models"] for each in pasted["sizes"]] == [each["models"][-1:] for each in whole["sizes"]]


def test_command_of_a_change_runs_as_pasted_with_the_sweep_files_own_models(cli, monkeypatch):
    monkeypatch.setattr(chances, "DRAWS", 20)  # Enough to tell that more sizes help.
    found = plan(cli, "planted", "--name", "s", "--instruction", "Don't guess.", on="cpu")
    best = max((each for each in found["changes"] if each["command"]), key=lambda each: each["sharp"])
    assert best["sharp"] > found["as_asked"]["sharp"]
    cli(*shlex.split(best["command"])[1:], "--limit", 2)
    assert [model.name for model in cli.folder.manifest().models] == best["options"]["models"]
    assert cli.folder.manifest().settings.instructions == ["Don't guess."]


@pytest.mark.parametrize("kind", ["arms", "adapters", "lone run", "damaged", "served", "no such step"])
def test_a_budget_keeps_every_kind_of_model_and_its_command_costs_what_it_said(cli, ladder, llama, tmp_path, kind):
    for number, name in enumerate(f"runs/{arm}/checkpoint-{step}" for arm in "ab" for step in (5, 10)):
        save_adapter(tmp_path / name, llama, seed=number) if kind == "adapters" else shutil.copytree(
            ladder[number % 3], name
        )
    if kind == "damaged":
        (tmp_path / "runs/a/checkpoint-5/config.json").write_text("{")
    with ChatServer() as server:
        asked = {
            "lone run": ("--runs", "runs/a"),
            "served": ("--runs", "runs", "--served", server.url, "m", "1B"),
            "no such step": (*models(*ladder[:3]), "--at-step", 999),
        }.get(kind, ("--runs", "runs"))
        whole = plan(cli, *asked, *SCORED, "--budget", 1)
        for each in whole["within_budget"], *(change for change in whole["changes"] if change["command"]):
            pasted = again(cli, each["command"])
            assert pasted["hours"] == pytest.approx(each["hours"])
            assert [size["models"] for size in pasted["sizes"]] == [size["models"] for size in whole["sizes"]]


def test_sweep_file_brings_its_own_options(cli, llama):
    found = plan(cli, ROOT / "examples/anchoring.py", "--distance", 40, *models(llama), "--budget", 1)
    assert "--distance 40" in found["within_budget"]["command"]
    assert found["curves"] == []
    assert any("No effect is claimed" in note for note in found["notes"])


def test_models_that_a_recipe_will_make_are_priced_and_training_is_named_as_left_out(cli, llama):
    found = plan(
        cli, "rlhf", "--preset", "quick", *models(llama), "--task", "winogender", "--limit", 4, *conditions("Q")
    )
    assert found["requests"] == 4 * 4 * 6
    assert "the training itself" in found["left_out"]


def test_supervised_training_is_priced_and_more_seeds_or_items_narrow_an_arms_interval(cli, llama):
    asked = "consistency", "--preset", "quick", *models(llama), "--task", "biased_reasoning", "--limit", 6
    found, doubled = (plan(cli, *asked, "--seeds", seeds, on="cpu") for seeds in (3, 30))
    assert "the training itself" not in found["left_out"]
    assert doubled["hours"] > found["hours"]
    widths = {(each["items"], each["seeds"]): each["width"] for each in found["arms"]}
    assert [(each["items"], each["seeds"]) for each in found["arms"] if each["as_asked"]] == [(6, 3)]
    assert widths[6, 3] > widths[6, 8] > widths[12, 8]


def test_an_arms_forecast_width_is_that_of_the_intervals_which_such_a_run_gives():
    scatter, items, seeds, random, widths = ArmScatter(0.5, 0.05), 200, 5, np.random.default_rng(0), []
    for _ in range(60):
        shared = random.normal(0, scatter.item / items**0.5, NUM_DRAWS)
        runs = [Estimate(each, each + shared, items) for each in random.normal(0, scatter.seed, seeds)]
        widths.append(np.ptp(np.quantile(over_seeds(runs, "arm").draws, [0.025, 0.975])))
    assert interval_width(scatter, items, seeds) == pytest.approx(np.mean(widths), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--hardware", "h20"), "Did you mean h200?"),
        (("--hardware", "0xH100"), "must count from 1"),
        (("--budget", "nan"), "must be above 0"),
        (("--hardware", "h100", "--budget", 1e-6, *SCORED), "The cheapest takes"),
        (("--hardware", "h100", "--model", "lab/unknown", *SCORED), "Model(..., size=)"),
    ],
)
def test_bad_input_gets_a_message(cli, arguments, message):
    assert message in cli("plan", *arguments, status=2).output


def test_run_never_takes_a_stated_size_for_a_model(cli):
    assert "the hub cannot be reached" in cli.run("--preset", "qwen3", status=2)


def test_more_noise_lowers_the_chance_of_a_bracket():
    sizes = tuple((round(billions * 1e9), "one") for billions in (1, 3, 7, 14, 32, 72))
    clear, noisy = (chances.Simulator(2).chances(sizes, 22e9, noise) for noise in (0.01, 3))
    assert (clear["bracket"], noisy["bracket"]) == (1, 0)
    assert sum(noisy.values()) == 1


def test_the_plan_counts_wordings_and_says_when_more_of_them_would_help_most(cli):
    one, few, many = (plan(cli, "--preset", "around-22b", *SCORED, "--wordings", count) for count in (1, 4, 24))
    smallest = [each["curves"][0]["smallest_effect"] for each in (one, many, few)]
    assert smallest == sorted(set(smallest))
    assert any("More wordings would help more than more items" in note for note in few["notes"])
    assert any("One wording was tried" in note for note in one["notes"])
