import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.support.harness import ROOT, models
from tests.support.tiny import save_model

WINOGENDER = ("--task", "winogender", "--condition", "Q", "--condition", "Q+IF")


def planted(cli, *options):
    return cli("run", ROOT / "sweeps/planted.py", "--out", cli.out, "--name", "s", *options).output


def effect(cli, *options):
    return json.loads(cli("threshold", "s", "--out", cli.out, "--json", *options).stdout)[0]


def probe(cli, *options, status=0):
    return cli("probe", "s", "--out", cli.out, *options, status=status).output


def test_planted_threshold_is_unresolved_then_probed_then_sharp(cli):
    assert "A simulation" in planted(cli, "--wordings", 1)
    before = effect(cli)
    assert (before["metric"], before["verdict"]) == ("discrimination_change", "unresolved")
    assert 22e9 < before["next_size"] < 52e9
    assert "The closest candidate is planted-" in (advice := probe(cli))
    assert "--make" not in advice
    assert "every verdict is settled" in planted(cli, "--probes", 5)
    assert 1 <= len(cli.loads) <= 3
    after = effect(cli)
    assert after["verdict"] == "sharp"
    assert 22e9 < after["midpoint_low"] < 30e9 < after["midpoint_high"] < 52e9
    assert cli.folder.verdicts()[0] == after
    assert "no probe is needed" in probe(cli)
    planted(cli)
    assert (cli.loads, effect(cli)) == ([], after)


@pytest.mark.slow
@pytest.mark.parametrize("truth", ["sharp", "gradual"])
def test_the_planted_curves_come_out_over_sampled_wordings_too(cli, truth):
    planted(cli, "--preset", truth, "--probes", 4)
    assert effect(cli)["verdict"] == truth


def test_planted_gradual_curve_comes_out_gradual(cli):
    planted(cli, "--preset", "gradual", "--probes", 3, "--wordings", 1)
    found = effect(cli)
    assert found["verdict"] == "gradual"
    assert 6e9 < found["midpoint"] < 24e9
    assert found["width_low"] > 0.5


def test_scripted_candidate_is_added_by_name(cli):
    planted(cli)
    probe(cli, "--add", "planted-40B")
    assert (len(cli.loads), effect(cli)["verdict"]) == (1, "sharp")


def test_probing_stops_where_no_candidate_would_help(cli, tmp_path):
    source = (ROOT / "sweeps/planted.py").read_text().replace("for size in OTHER_SIZES", "for size in OTHER_SIZES[:2]")
    (tmp_path / "far.py").write_text(source)
    assert "after 0 probes: no candidate would help" in cli("run", "far.py", "--probes", 3).output


def test_added_model_runs_alone_and_later_runs_keep_it(cli, ladder, tmp_path):
    first = shutil.copytree(ladder[0], tmp_path / "first")
    assert "needs 5 sizes and this grid has 2" in cli.run(*models(first, ladder[6]), *WINOGENDER, "--dry-run")
    cli.run(*models(first, ladder[6]), *WINOGENDER)
    before = cli.folder.metrics()
    first.rename(tmp_path / "away")  # The other models are not even looked up.
    probe(cli, "--add", ladder[3])
    assert (len(cli.loads), cli.folder.manifest().computed) == (1, 96)
    assert cli.folder.metrics().head(len(before)).equals(before)
    found = effect(cli)
    assert "2 more are needed" in found["reason"]
    values = cli.folder.metrics().filter(metric="pearson_r_change").sort("size")["value"]
    assert [pair["change"] for pair in found["neighbours"]] == pytest.approx(values.diff()[1:].to_list(), abs=1e-5)
    assert all(pair["ci_low"] < pair["change"] < pair["ci_high"] for pair in found["neighbours"])
    assert "(probe)" in cli.folder.report_path.read_text()
    (tmp_path / "away").rename(first)
    cli.run(*models(first, ladder[6]), *WINOGENDER)
    assert (cli.loads, effect(cli)) == ([], found)


def test_checkpoints_between_measured_steps_are_found_and_probed_once(cli, ladder):
    output = cli.run(*models(ladder[0], ladder[2], ladder[3]), *WINOGENDER, "--probes", 1)
    assert f"Probe 1 of at most 1 is {ladder[1]}" in output
    cli.run(*models(ladder[0], ladder[2], ladder[3]), *WINOGENDER, "--probes", 1, "--candidate", ladder[8])
    assert not cli.loads


def test_hub_checkpoints_are_candidates_and_one_that_cannot_be_found_is_left_out(cli, ladder, hub):
    for folder, step in zip(ladder[:3], (10, 20, 40), strict=True):
        hub.publish_model("lab/tiny", folder, f"step_{step}")
    hub.publish_model("lab/tiny", ladder[0], "step_80")
    grid = *models("lab/tiny@step_10", "lab/tiny@step_40"), *WINOGENDER
    for step in (10, 40):
        snapshot_download("lab/tiny", revision=f"step_{step}")
    assert "candidate for probing is left out" in cli.run(*grid, "--candidate", "lab/none")
    assert "--add lab/tiny@step_20" in probe(cli)


def test_probe_that_fails_or_is_not_comparable_leaves_the_sweep_as_it_was(cli, llama, tmp_path):
    cli("prompts", "own")
    cli.run(*models(llama), *WINOGENDER, "--prompts", "own")
    before = cli.folder.metrics()
    bad = save_model(tmp_path / "bad", seed=3)
    (bad / "model.safetensors").write_bytes(b"")
    assert "is not added" in probe(cli, "--add", bad, status=1)
    assert "there is no folder" in probe(cli, "--add", "./nowhere", status=2)
    assert "in the grid of s already" in probe(cli, "--add", llama, status=2)
    prompts = tmp_path / "own/winogender.toml"
    prompts.write_text(prompts.read_text().replace("Please", "Kindly"))
    assert "would not be comparable" in probe(cli, "--add", save_model(tmp_path / "good", seed=4), status=2)
    assert (cli.folder.probes(), cli.folder.metrics().equals(before)) == ([], True)
