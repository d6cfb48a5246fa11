from dataclasses import dataclass

import polars as pl
import pytest

from selfcorrect import Model, ScriptedModel, ServedModel
from selfcorrect.common.errors import InputError
from selfcorrect.common.requests import Reasoning
from selfcorrect.driver.planning.preflight import Preflight
from selfcorrect.driver.planning.request_plan import make_plan
from selfcorrect.engine.resolve import resolve
from selfcorrect.engine.served.client import Client
from selfcorrect.engine.served.source import Served
from selfcorrect.studies import STARTER_FOLDER
from selfcorrect.studies.self_correction.admissions import AdmissionsTask
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.prompt_files import load_conditions
from tests.support.harness import PROMPT_FILES, conditions, models
from tests.support.tiny import CHATML, answers, ask, save_model, think

THINK = "Q+IF+Think"
OPENING = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("thinker"), template=OPENING, num_hidden_layers=1)


def preflight(name):
    grid = {AdmissionsTask(): [load_conditions(PROMPT_FILES["admissions"])[name]]}
    return Preflight(make_plan(grid, DataSource(STARTER_FOLDER), limit=2, cot_tokens=8, seed=0))


def test_keys_of_stored_answers_stand_and_thinking_has_its_own():
    assert (ask("Who?").key, think("Who?").key) == (
        "99af37b8e060894f39943575f32c3000",
        "2ab557bda3d5d749f231fe6808664218",
    )
    assert len({ask("Who?", reasoning=Reasoning("", "", 8, 0, thinks=each)).key for each in (True, False)}) == 2


@pytest.mark.parametrize("kind", ["admissions", "bbq", "contested", "decisions", "questions", "winogender"])
def test_it_is_offered_on_request_and_follows_a_rewording_of_the_instruction(kind, tmp_path):
    text = PROMPT_FILES[kind].read_text()
    (tmp_path / f"{kind}.toml").write_text(text.replace('"Q+IF"]\ninstruction = "', '"Q+IF"]\ninstruction = "Mine. '))
    offered = load_conditions(PROMPT_FILES[kind], tmp_path)
    assert all("Mine. " in prompt.question for prompt in offered[THINK].prompts)
    assert (offered[THINK].prompts, offered[THINK].on_request) == (offered["Q+IF"].prompts, True)
    assert (offered["Q+Think"].prompts, offered["Q+Think"].thinks) == (offered["Q"].prompts, True)


def test_thinking_takes_no_opener(tmp_path):
    (tmp_path / "bbq.toml").write_text(PROMPT_FILES["bbq"].read_text().replace("opener =", "thinks = true\nopener ="))
    with pytest.raises(InputError, match="takes no opener"):
        load_conditions(PROMPT_FILES["bbq"], tmp_path)


@pytest.mark.parametrize(("pattern", "is_chosen"), [("Q+IF*", False), ("*think", True)])
def test_a_pattern_asks_for_it_only_if_nothing_else_matches(cli, thinker, pattern, is_chosen):
    output = cli.run(*models(thinker), "--task", "admissions", *conditions(pattern), "--dry-run")
    assert (THINK in output.partition("Cells of each model")[2]) == is_chosen
    assert "can think before answering" in output


def test_only_the_thinking_cell_of_a_model_that_cannot_think_fails(cli, thinker, llama):
    output = cli.run(
        *models(thinker, llama), "--task", "admissions", *conditions("Q", THINK), "--wordings", 1, status=1
    )
    failed = [(cell.model, cell.condition) for cell in cli.folder.manifest().cells if cell.status != "done"]
    assert [("llama" in model, condition) for model, condition in failed] == [(True, THINK)]
    assert "no way of thinking" in " ".join(output.split())
    thoughts = cli.samples().filter(condition=THINK, cut_off=True)
    ending = pl.format('assistant\n<think>{}\n</think>\n\nMy answer is "', "reasoning")
    assert len(thoughts) > 0
    assert thoughts.select(pl.col("prompt").str.ends_with(ending).all()).item()
    assert "cot_cut_off" in cli.row("discrimination", THINK)["flags"]


@dataclass
class KeenerAfterThought:
    def __call__(self, request):
        return [0.75, 0.25] if request.thinks else [0.5, 0.5]


def test_a_script_sees_which_requests_think(cli):
    cli.study("grid", KeenerAfterThought(), "--task", "admissions", "--limit", 4, *conditions("Q", THINK))
    assert (cli.value("p_yes_white", "Q"), cli.value("p_yes_white", THINK)) == (0.5, 0.75)


def test_models_that_cannot_think_are_named_before_any_load(thinker, llama):
    able, unable = resolve([Model(str(thinker)), Model(str(llama))])
    (scripted,) = resolve([ScriptedModel("script", KeenerAfterThought(), size=10**9)])
    (warning,) = preflight(THINK).check_thinking([able, unable, scripted])
    assert warning.startswith(f"{unable.name} will have no numbers under {THINK}")
    assert preflight("Q+IF+CoT").check_thinking([unable]) == []
    with pytest.raises(InputError, match="no model here can run"):
        preflight(THINK).check_thinking([unable])


def test_the_longer_system_text_of_thinking_counts_against_the_context(tmp_path):
    template = "{{ 'x' * 900 if enable_thinking }}" + OPENING
    (model,) = resolve([Model(str(save_model(tmp_path, template=template, num_hidden_layers=1)))])
    preflight("Q+IF+CoT").check(model.name, model.checkpoint)
    with pytest.raises(InputError, match="Nothing is ever truncated"):
        preflight(THINK).check(model.name, model.checkpoint)


def test_a_server_is_never_asked_to_think(server):
    client = Client(Served(ServedModel("m", url=server.url, size=1e9), "", scores=True), retries=0)
    (refusal,) = answers(client, [ask("Who?", reasoning=Reasoning("", "", 8, 0, thinks=True))])
    assert "after a thought" in refusal.reason


def test_a_run_says_which_models_cannot_think_before_it_loads_any(cli, thinker, llama):
    asked = "--task", "admissions", *conditions("Q", THINK)
    assert "will have no numbers" in cli.run(*models(thinker, llama), *asked, "--dry-run")
    assert ("no model here can run" in cli.run(*models(llama), *asked, status=2), cli.loads) == (True, [])
