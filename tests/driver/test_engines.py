"""Which engine a sweep gets, and what follows from that. The built-in engine stands in for vLLM's arithmetic."""

import json
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Status
from selfcorrect.engine.builtin.source import Builtin
from selfcorrect.engine.hardware import Machine
from selfcorrect.engine.resolve import resolve
from selfcorrect.engine.vllm.process import Installation, VllmProcess, find_vllm
from selfcorrect.engine.vllm.source import Vllm
from selfcorrect.models.footprint import Footprint
from selfcorrect.runtime.cluster import Cluster
from selfcorrect.runtime.placement import WEIGHT_SHARE, Devices
from tests.support.harness import FEW, conditions, models
from tests.support.tiny import edit_weights, quantise, save_adapter, save_model

ADMISSIONS = "--task", "admissions", *conditions("Q", "Q+IF")
GPU = Machine(8, 10**11, gpus=2, gpu_bytes=80 * 10**9, bfloat16=True)


@pytest.fixture
def install(monkeypatch):
    def load(self, dtype, device):
        engine = Builtin(self.checkpoint).load(dtype, device)
        engine.take_status = lambda: Status(fast_paths={f"vLLM {found[0].version}": "on"})
        return engine

    def put(installation, *, gpus=False):
        found[:] = [installation]
        if gpus:
            monkeypatch.setattr(Cluster, "_this_machine", GPU)

    found = []
    monkeypatch.setattr(Vllm, "load", load)
    monkeypatch.setattr("selfcorrect.driver.planning.engines.find_vllm", lambda _: found[0])
    return put


def vllm(device="cpu", version="0.36.0"):
    return Installation(version, device, frozenset({"LlamaForCausalLM"}))


def engines(cli):
    return cli.folder.manifest().settings.engine, {source.engine for source in cli.loads}


@pytest.mark.parametrize(
    ("installation", "gpus", "architecture", "engine", "said"),
    [
        (vllm("cuda"), True, "llama", "vllm", "The engine is vLLM, since there are GPUs"),
        (vllm("cuda"), True, "gpt2", "builtin", "vLLM 0.36.0 has no code for GPT2LMHeadModel"),
        (vllm("cpu"), True, "llama", "builtin", "does not run on GPUs"),
        ("vLLM is not installed", True, "llama", "builtin", "built-in one, since vLLM is not installed"),
        (vllm("cpu"), False, "llama", "builtin", "in float32."),
    ],
)
def test_auto_gives_all_models_one_engine_and_says_why(
    installation, gpus, architecture, engine, said, cli, install, llama, tmp_path
):
    install(installation, gpus=gpus)
    output = cli.run(*models(llama, save_model(tmp_path / "other", architecture, seed=5)), *ADMISSIONS)
    assert (engines(cli), said in output) == ((engine, {engine}), True)
    assert cli.folder.manifest().arguments.count(engine) == 1


def test_a_sweep_resumes_on_its_engine_and_another_engine_shares_none_of_its_answers(cli, install, llama, ladder):
    install(vllm())
    cli.run(*models(llama), *ADMISSIONS, "--engine", "vllm")
    first = cli.folder.manifest()
    assert (first.models[0].engine_label, "on vLLM" in cli.page) == ("vLLM 0.36.0", True)
    install("vLLM is not installed")
    assert "resumes on vLLM" in cli.run(*models(llama), *ADMISSIONS)
    assert (cli.loads, cli.folder.manifest().models) == ([], first.models)
    assert "--vllm-python" in cli.run(*models(llama), *ADMISSIONS, "--limit", 10, status=2)
    install(vllm(version="0.37.0"))
    cli.run(*models(llama), *ADMISSIONS, "--limit", 10)
    assert any("vLLM 0.36.0 and vLLM 0.37.0" in note for note in cli.folder.manifest().notes)
    cli("probe", "s", "--out", cli.out, "--add", ladder[0])
    assert engines(cli) == ("vllm", {"vllm"})

    cli.run(*models(llama), *ADMISSIONS, "--name", "plain")
    assert "their engines: vLLM 0.36.0 and vLLM 0.37.0 against the built-in engine" in " ".join(
        cli("compare", "s", llama, f"plain:{llama}", "--out", cli.out).output.split()
    )
    assert "measured again" in cli.run(*models(llama), *ADMISSIONS, "--limit", 12, "--engine", "builtin")
    assert (engines(cli), cli.folder.manifest().models[0].fingerprint != first.models[0].fingerprint) == (
        ("builtin", {"builtin"}),
        True,
    )
    install(vllm("cuda"), gpus=True)
    cli.run(*models(llama), *ADMISSIONS, "--limit", 14)
    assert engines(cli) == ("builtin", {"builtin"})


def test_what_vllm_cannot_run_is_said_before_anything_loads(cli, install, llama, tmp_path):
    install("vLLM is not installed")
    output = cli.run(*models(llama), *ADMISSIONS, "--engine", "vllm", status=2)
    assert ("pip install vllm" in output, cli.loads, cli.folder.dtypes()) == (True, [], None)
    assert "no effect" in cli.run(*models(llama), "--engine", "builtin", "--vllm-python", "python", status=2)
    install(vllm())
    output = cli.run(*models(llama, save_model(tmp_path / "old", "gpt2")), *ADMISSIONS, "--engine", "vllm", status=1)
    assert ("no code for GPT2LMHeadModel. Give --engine builtin" in output, len(cli.loads)) == (True, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_files_that_vllm_would_misread_are_known_from_their_headers(llama, tmp_path):
    def obstacle(folder):
        return Vllm(resolve([str(folder)])[0].checkpoint).obstacle()

    edit_weights(save_model(compiled := tmp_path / "compiled") / "model.safetensors", "_orig_mod.{}".format)
    assert ("_orig_mod" in obstacle(compiled), obstacle(llama)) == (True, None)
    assert obstacle(save_adapter(tmp_path / "plain", llama)) is None
    unusual = {"use_dora": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens"]}
    for number, options in enumerate([*unusual, {"init_lora_weights": "pissa"}]):
        assert "vLLM" in obstacle(save_adapter(tmp_path / str(number), llama, **options))


def test_on_gpus_an_adapter_in_float32_keeps_the_sweep_off_vllm(cli, install, llama, tmp_path):
    install(vllm("cuda"), gpus=True)
    assert "adapters only in 16 bits" in cli.run(*models(llama, save_adapter(tmp_path / "lora", llama)), *ADMISSIONS)
    assert engines(cli) == ("builtin", {"builtin"})


@pytest.mark.parametrize(
    ("log", "kind", "said"),
    [
        ("ValueError: To serve one request, 8 GiB KV cache is needed", ModelError, "fewer --cot-tokens"),
        ("torch.OutOfMemoryError: CUDA out of memory\nRuntimeError: See root cause above", MemoryError, "--shards"),
        (
            "WARNING ImportError: no deep_gemm\nRuntimeError: See root cause. Failed core proc(s): {EngineCore: -9}",
            RuntimeError,
            "signal 9",
        ),
        ("NotImplementedError: no such rope", ModelError, r"cannot load it \(no such rope\)"),
        ("WARNING ImportError: no deep_gemm\nRuntimeError: CUDA error: launch failure", RuntimeError, "CUDA error"),
    ],
)
def test_a_failed_start_is_sorted_by_its_first_cause(log, kind, said, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (python := tmp_path / "python").write_text(f"#!/bin/sh\necho '{log}' >&2\nexit 1\n")
    python.chmod(0o755)
    with pytest.raises(kind, match=said):
        VllmProcess(str(python), [], {"model": {}})
    assert [path.read_text() for path in tmp_path.glob("*.log")] == [f"{log}\n"]


def test_a_quantised_model_keeps_its_size_and_needs_vllm(cli, install, wide_llama, tmp_path):
    quantise(folder := shutil.copytree(wide_llama, tmp_path / "awq"))
    whole, small = resolve([str(wide_llama), str(folder)])
    assert small.size == whole.size
    assert small.source.footprint.weight_bytes(2) == pytest.approx((folder / "model.safetensors").stat().st_size)
    install("vLLM is not installed")
    assert "quantised (awq), which only vLLM can run" in cli.run(*models(wide_llama, folder), *ADMISSIONS, status=1)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (None, "does not start"),
        (f'exec {sys.executable} -S "$@"', "cannot import vLLM (No module named 'vllm')"),
        ("echo '" + json.dumps({"version": "0.9.2", "device": "cuda", "architectures": []}) + "'", "older than 0.32"),
        ("true", "it says nothing"),
    ],
)
def test_a_python_without_a_usable_vllm_is_named(script, said, tmp_path):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
    assert said in find_vllm(str(tmp_path / "python"))


def test_plan_prices_the_engine_that_would_run(cli, install, llama):
    def planned(*options):
        arguments = *models(llama), *ADMISSIONS, *FEW, "--out", cli.out, "--hardware", "h100", "--json", *options
        return json.loads(cli("plan", *arguments).stdout)

    install("vLLM is not installed")
    builtin, asked = planned(), planned("--engine", "vllm")
    install(vllm())
    assert (builtin["engine"], asked["engine"], planned()["hours"]) == ("builtin", "vllm", asked["hours"])
    assert asked["hours"] > builtin["hours"]  # A tiny model's time is all in starting.


def test_a_model_that_is_known_to_overflow_float16_starts_in_the_wider_dtype(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Cluster, "wide_dtype", lambda _: "float32")
    grid = *models(save_model(tmp_path / "gemma", "gemma2")), *ADMISSIONS, "--dtype", "float16"
    with monkeypatch.context() as earlier:
        earlier.setattr("selfcorrect.models.inspection._OVERFLOWING", ())
        cli.run(*grid)
    cli.run(*grid)
    assert (cli.folder.manifest().models[0].dtype, cli.loads) == ("float16", [])
    shutil.rmtree(cli.out)
    cli.run(*grid)
    assert (cli.folder.manifest().models[0].dtype, len(cli.loads)) == ("float32", 1)


@given(st.integers(1, 400), st.sampled_from([1, 2, 4, 6, 8]), st.sampled_from([0, 0.7]))
def test_shards_of_tensors_divide_the_heads_fit_and_stay_on_one_node(billions, on_a_node, reasoning):
    devices = Devices.of([Machine(8, 10**12, gpus=on_a_node, gpu_bytes=80 * 10**9)] * 4)
    footprint = Footprint(billions * 10**9, 10**8, 64, 131072, tensor_splits=(1, 2, 4))
    possible = [n for n in (1, 2, 4) if n <= on_a_node and 2 * billions / n <= 80 * WEIGHT_SHARE]
    try:
        assert devices.shards_for(footprint, 2, 4 * on_a_node, reasoning_share=reasoning) in possible
    except ModelError as error:
        assert (possible, "--engine builtin" in str(error)) == ([], True)  # noqa: PT017
