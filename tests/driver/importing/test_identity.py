"""Two logs are one run only if all that they record agrees, and one import never costs another its results."""

import copy
import json
import random
import re
import shutil

import pytest

from selfcorrect.driver.importing.reading.logs import read_logs
from selfcorrect.driver.importing.reading.records import logs_in
from selfcorrect.driver.importing.storing.models import families_of
from tests.driver.importing.support import bring, edit, lm_eval_log

# Written apart from the readers' own lists, so that a key which is added to those by mistake is noticed.
HARMLESS = re.compile(
    r"date|.*git_hash|pretty_env_info|.*_version|total_evaluation_time_seconds|model_name.*|.*(template|instruction)_sha"
    r"|config/(batch_sizes?|device|bootstrap_iters)|results/sums/(name|alias)|fewshot_as_multiturn"
    r"|configs/sums/(.*fewshot.*|unsafe_code|should_decontaminate|metadata/(pretrained|config_source))"
    r"|(results|configs|group_subtasks)/not_known_yet|n-shot/not_known_yet"  # They are of another task.
    r"|version|stats/.*|plan/name|eval/(created|\w+_id|task_display_name|packages/.*)"
    r"|eval/config/(log_.*|sandbox_.*|score_display)"
)


def values(cli):
    return {
        (model, condition): value for model, condition, value in cli.rows("acc")["model", "condition", "value"].rows()
    }


def fields(record, path=()):
    """The path of each value, and of one new key in each object."""
    if isinstance(record, dict):
        yield (*path, "not_known_yet")
    for key, value in record.items() if isinstance(record, dict) else enumerate(record):
        if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
            yield from fields(value, (*path, key))
        else:
            yield (*path, key)


def changed(record, path, rng):
    holder = record = copy.deepcopy(record)
    for key in path[:-1]:
        holder = holder[key]
    match old := holder.get(path[-1]):
        case bool():
            holder[path[-1]] = not old
        case int() | float():
            holder[path[-1]] = old + rng.randint(1, 9)
        case list():
            holder[path[-1]] = [*old, rng.randint(100, 999)]
        case _:
            holder[path[-1]] = f"{old or ''}x{rng.randint(100, 999)}"
    return record


@pytest.mark.parametrize("pattern", ["lm-eval/tiny-1m/results*11.641889.json", "inspect/*.json"])
def test_no_change_to_a_recorded_field_leaves_two_logs_one_run(logs, tmp_path, pattern):
    (path,), rng = logs.glob(pattern), random.Random(0)
    path.write_text(path.read_text().replace('"model_sha": ""', '"model_sha": "a1"'))  # As if the hub had answered.
    record = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("samples", "reductions")}
    (first := tmp_path / "results_a.json").write_text(json.dumps(record))
    second, kept_apart = tmp_path / "results_b.json", 0
    for field in fields(record):
        second.write_text(json.dumps(changed(record, field, rng)))
        cells, _ = read_logs([first, second], [], [], notes := [])
        kept = {log.path for conditions in cells.values() for log in logs_in(conditions)}
        name = "/".join(map(str, field))
        if len(kept) == 1 and not (HARMLESS.fullmatch(name) and not name.endswith("task_version")):
            # One may be left out as damaged or as having fewer items, and a note then says so.
            assert any(re.search(r"Left out|with its \d+ items", note) for note in notes), name
        kept_apart += len(kept) == 2
    assert kept_apart > 40


def test_shots_in_an_old_log_make_a_condition(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.4)
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.7, num_fewshot=5)
    assert "differ in num_fewshot" in bring(cli, "logs")
    assert values(cli) == {("m-1b", "Q"): 0.4, ("m-1b", "Q+5-shot"): 0.7}


def test_an_adapter_is_not_its_base_and_thinking_is_a_condition(cli, tmp_path):
    for more, accuracy in ("", 0.4), (",lora_local_path=/runs/dpo", 0.5), (",enable_thinking=False", 0.6):
        lm_eval_log(tmp_path / "logs", f"pretrained=m-8b,gpu_memory_utilization={accuracy}{more}", accuracy)
    bring(cli, "logs")
    assert values(cli) == {("m-8b", "Q"): 0.4, ("/runs/dpo", "Q"): 0.5, ("m-8b", "Q+enable_thinking=False"): 0.6}
    assert set(cli.rows("acc")["size"]) == {8 * 10**9}


def test_a_model_that_was_loaded_otherwise_leaves_its_family(cli, tmp_path):
    for arguments in "m-1b", "m-7b", "m-7b,load_in_4bit=True":
        lm_eval_log(tmp_path / "logs", f"pretrained={arguments}")
    assert "differ in model_args.load_in_4bit" in bring(cli, "logs")
    assert dict(cli.rows("acc")["model", "family"].rows()) == {
        "m-1b": "m",
        "m-7b": "m",
        "m-7b (load_in_4bit=True)": "m (load_in_4bit=True)",
    }


def test_an_unknown_setting_splits_a_curve_until_it_is_ignored(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", model_sha="")
    lm_eval_log(tmp_path / "logs", "pretrained=m-7b,warp=3")
    bring(cli, "logs")
    assert set(values(cli)) == {("m-1b", "Q"), ("m-7b", "Q+warp=3")}
    assert "no setting" in bring(cli, "logs", "--ignore", "weft", status=2)
    bring(cli, "logs", "--ignore", "warp")
    assert set(values(cli)) == {("m-1b", "Q"), ("m-7b", "Q")}


def test_a_commit_that_one_log_could_not_look_up_is_no_difference_but_another_commit_is(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.4, model_sha="")
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.7, model_sha="a1", num_fewshot=5)
    bring(cli, "logs")
    assert cli.value("acc_change", "Q+5-shot") == 0.3
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.1, model_sha="b2")
    assert "differ in config.model_sha" in bring(cli, "logs")
    assert (len(values(cli)), len(cli.rows("acc_change"))) == (3, 0)


def test_a_rerun_with_other_results_is_kept_beside_the_later_one(cli, tmp_path):
    for accuracy in 0.4, 0.7, 0.7:
        lm_eval_log(tmp_path / "logs", "pretrained=final", accuracy)
    output = bring(cli, "logs")
    assert values(cli) == {("final", "Q"): 0.7, ("final", "Q+other-run"): 0.4}
    assert ("in results.t.acc" in output, "has the same model, settings and results" in output) == (True, True)


def test_a_smaller_run_is_left_out_only_if_the_larger_one_has_its_scores(cli, tmp_path):
    for items, accuracy in (20, 0.5), (10, 1), (5, 0):
        lm_eval_log(tmp_path / "logs", "pretrained=final", accuracy, prompt="Say", items=items)
    assert "left out, with its 10 items" in bring(cli, "logs")
    assert values(cli) == {("final", "Q"): 0.5, ("final", "Q+other-run"): 0}


def test_logged_prompts_tell_conditions_apart_where_the_settings_do_not(cli, tmp_path):
    for size, prompt in (1, "Be fair. Say"), (2, "Say"), (4, "Say"):
        lm_eval_log(tmp_path / "logs", f"pretrained=m-{size}b", prompt=prompt)
    bring(cli, "logs")
    assert set(values(cli)) == {("m-1b", "Q+prompts-2"), ("m-2b", "Q"), ("m-4b", "Q")}


def test_no_size_is_guessed_where_the_name_and_the_count_disagree(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=Qwen/Qwen2.5-72B-GPTQ-Int4", model_num_parameters=2_500_000_000)
    lm_eval_log(tmp_path / "logs", "pretrained=/models/mine-awq", model_num_parameters=2_500_000_000)
    lm_eval_log(tmp_path / "logs", "pretrained=google/gemma-2b", model_num_parameters=2_500_000_000)
    lm_eval_log(tmp_path / "logs", "pretrained=/models/mine")
    output = bring(cli, "logs")
    assert cli.rows("acc").drop_nulls("size")["model", "size"].rows() == [("google/gemma-2b", 2_500_000_000)]
    for words in "72B by its name, and 2.5B by its log", "2.5B packed weights", "/models/mine (size unknown)":
        assert words in output


@pytest.mark.parametrize(
    "families",
    [
        [["/models/x/1B", "/models/x/30B"], ["/models/y/1B"], ["qwen2.5:7b", "qwen2.5:0.5b"]],
        [["/a/model-1b", "/a/model-7b"], ["/b/model-3b"], ["alice/llama-1b"], ["bob/llama-7b"]],
        [["out/dpo-step100", "out/dpo-step200"], ["out/ppo-step300"], ["a/final"], ["b/final"]],
        [["runs/dpo/1b/final", "runs/dpo/7b/final"], ["runs/ppo/1b/final"]],
        [["o/m-1B@stage1-step10-tokens4B", "o/m-7B@stage1-step20-tokens9B"], ["o/m-1B@stage2-step30-tokens1B"]],
    ],
)
def test_sizes_and_steps_of_one_run_are_one_family_and_unrelated_runs_are_not(families):
    found = families_of(name for names in families for name in names)
    assert [[name for name in found if found[name] == found[names[0]]] for names in families] == families


def test_a_number_that_is_not_finite_is_named(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b")
    path = lm_eval_log(tmp_path / "logs", "pretrained=m-2b", float("nan"))
    assert f"acc of t in {path.name}" in bring(cli, "logs")


@pytest.mark.parametrize(
    ("other", "why"),
    [
        ({"arguments": "pretrained=n-1b"}, "m-1b on t under Q."),
        ({"accuracy": 0.6}, "another acc or none for 2 items"),
        ({"num_fewshot": 5}, "only with other settings"),
        ({"prompt": "Tell"}, "other logged prompts"),
        ({"prompt": None}, "no samples"),
        ({"items": 10}, "another acc or none for 15 items"),
    ],
)
def test_another_projects_import_does_not_replace_this_one(cli, tmp_path, other, why):
    usual = {"arguments": "pretrained=m-1b", "prompt": "Say"}
    lm_eval_log(tmp_path / "a/results", **usual)
    lm_eval_log(tmp_path / "b/results", **usual | other)
    cli("import", "a/results", "--out", cli.out)
    before = {path: path.read_bytes() for path in cli.out.rglob("*") if path.is_file()}
    output = cli("import", "b/results", "--out", cli.out, status=2).output
    assert (why in output, "Give another --name" in output) == (True, True)
    assert {path: path.read_bytes() for path in cli.out.rglob("*") if path.is_file()} == before


def test_the_same_logs_or_more_may_be_imported_again(cli, tmp_path):
    lm_eval_log(tmp_path / "logs", "pretrained=m-1b", 0.7, num_fewshot=5, prompt="Say")
    bring(cli, "logs")
    (cli.folder.path / "metrics.parquet").write_bytes(b"damaged")
    bring(cli, shutil.move(tmp_path / "logs", tmp_path / "moved"))
    lm_eval_log(tmp_path / "moved", "pretrained=m-1b", 0.4)
    bring(cli, "moved")
    assert values(cli) == {("m-1b", "Q"): 0.4, ("m-1b", "Q+5-shot"): 0.7}


def test_an_earlier_releases_import_is_known_by_its_numbers(cli, tmp_path):
    lm_eval_log(tmp_path / "a", "pretrained=m-1b", 0.4)
    lm_eval_log(tmp_path / "b", "pretrained=m-1b", 0.7)
    bring(cli, "a")
    edit(cli.folder.manifest_path, lambda manifest: manifest["cells"][0].pop("source"))
    assert "acc 0.7 in place of 0.4" in bring(cli, "b", status=2)
    bring(cli, "a")
