import json
import sys

import pytest

from tests.engine.test_guard import saved, wrong_steps
from tests.support.harness import ROOT
from tests.support.tiny import make_model, save_adapter, save_model


def check(cli, model, *options, status=0):
    return json.loads(cli("check", "--model", model, "--no-compile", "--json", *options, status=status).stdout)


def statuses(report):
    return {path: result["status"] for path, result in report["paths"].items()}


def test_check_reports_each_path_and_the_largest_difference(cli, llama, tmp_path):
    report = check(cli, save_adapter(tmp_path / "adapter", llama), "--dtype", "float32")
    assert (report["ok"], report["device"], report["dtype"]) == (True, "cpu", "float32")
    assert 0 < report["largest_difference"] < 1e-4
    assert statuses(report) == {"tree": "agrees", "decode": "agrees", "compile": "skipped"}


def test_check_fails_on_a_path_that_disagrees(cli, llama, monkeypatch):
    wrong_steps(monkeypatch)
    report = check(cli, llama, "--dtype", "float32", status=1)
    assert (report["ok"], statuses(report)["tree"], statuses(report)["decode"]) == (False, "agrees", "failed")
    assert report["largest_difference"] > 0.01


def test_check_falls_back_from_float16_as_a_sweep_would(cli, tmp_path):
    model = make_model(num_hidden_layers=2)
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    report = check(cli, saved(model, tmp_path / "large"), "--dtype", "float16")
    assert (report["ok"], report["dtype"] != "float16", "overflows float16" in report["notes"][-1]) == (True,) * 3


def test_check_refuses_bad_input_in_a_sentence(cli, llama, tmp_path):
    assert "it has 4 layers" in cli("check", "--model", llama, "--shards", 5, status=2).output
    assert "no folder" in cli("check", "--model", "./absent", status=2).output
    (save_model(tmp_path / "cut") / "model.safetensors").write_bytes(b"cut short")
    assert "does not load" in cli("check", "--model", tmp_path / "cut", status=2).output


@pytest.mark.slow
def test_check_runs_in_shards_where_only_torch_and_transformers_are_installed(shell, llama, tmp_path):
    absent = "ray mlflow polars peft accelerate scipy pydantic psutil matplotlib pooch platformdirs pandas sklearn"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent.split()}))")
    command = sys.executable, "-m", "selfcorrect.engine.check", "--model", llama, "--shards", 2, "--no-compile"
    output = shell.start(*command, "--dtype", "float16", "--json", cwd=ROOT, PYTHONPATH=str(tmp_path)).finish()
    report = json.loads(output[output.index("{") : output.rindex("}") + 1])
    assert (report["ok"], report["dtype"], statuses(report)["shards"]) == (True, "float16", "agrees")
    assert report["rounding"] > 0
