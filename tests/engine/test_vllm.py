"""A real vLLM, with tiny models."""

import json
import shutil
from collections import deque
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import OVERFLOW, Answer, Message, writing
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.engine.vllm.engine import VllmEngine
from selfcorrect.engine.vllm.settings import Launch
from selfcorrect.models.chat.tokenizers import load_chat
from tests.engine.test_guard import saved
from tests.support.harness import conditions, models
from tests.support.processes import is_alive
from tests.support.tiny import (
    FOR_VLLM,
    answers,
    ask,
    assert_equal_to_forward_pass,
    assert_same_answers,
    edit_json,
    forward_logprobs,
    make_model,
    make_tokenizer,
    mixed_requests,
    quantise,
    save_adapter,
    think,
)

pytestmark = pytest.mark.slow
IN_16_BITS = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16"), reason="vLLM's 16-bit code needs AVX-512 with bfloat16"
)
ADMISSIONS = "--task", "admissions", *conditions("Q", "Q+IF")


def test_an_adapter_in_tensor_parallel_shards_equals_the_built_in_engine(vllm_python, wide_llama, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", wide_llama, r=12, target_modules="all-linear")
    engine = VllmEngine(Launch(wide_llama, "float32", adapter, vllm_python, shards=2), load_chat(wide_llama))
    requests = [*mixed_requests()[:9], writing([Message("user", "Well?")], 9)]
    results = answers(engine, requests)
    family = psutil.Process(engine.process.pid).children(recursive=True)
    listening = {each.laddr.ip for member in family for each in member.net_connections() if each.laddr}
    engine.stop()
    assert_same_answers(results, answers(load_engine(wide_llama, adapter=adapter, dtype="float32"), requests), 2e-4)
    assert (
        abs(results[0].logprobs[0] - answers(load_engine(wide_llama, dtype="float32"), requests)[0].logprobs[0]) > 0.01
    )
    assert (listening, len(family) >= 3, [each for each in family if is_alive(each)]) == ({"127.0.0.1"}, True, [])


@IN_16_BITS
def test_overflow_is_found_in_replies_too_and_the_guard_refuses_other_numbers(vllm_python, tmp_path, monkeypatch):
    model = make_model(tie_word_embeddings=False, **FOR_VLLM)
    model.model.embed_tokens.weight.data[make_tokenizer().encode("~")[0]] *= 1e7
    folder = saved(model, tmp_path)
    edit_json(folder / "config.json", tie_word_embeddings=True)  # As in Mistral Small 3. Its own head must run.
    (folder / "zz-optimizer.safetensors").write_bytes(b"vLLM would read this too")
    engine = VllmEngine(Launch(folder, "float16", python=vllm_python), load_chat(folder))
    engine.guard()
    with monkeypatch.context() as patch:
        # The plain pass is of other weights than vLLM holds, as it would be if vLLM had passed over an adapter.
        other = load_engine(saved(make_model(seed=1, **FOR_VLLM), tmp_path / "other"), dtype="float32")
        patch.setattr(engine, "reference", lambda _: other)
        patch.setattr(engine, "stop", lambda: None)
        with pytest.raises(ModelError, match=r"on vLLM .* differs from a plain forward pass .* --engine builtin"):
            engine.guard()
    assert isinstance(answers(engine, [ask("Who?")])[0], Answer)
    assert "up to 2" in answers(engine, [writing([Message("user", "Who?")], 3, temperature=3)])[0].reason
    reply = writing([Message("user", "~")], 3, temperature=1)
    assert answers(engine, [ask("~"), think("~"), reply]) == [OVERFLOW] * 3
    engine.stop()


@IN_16_BITS
def test_a_quantised_model_is_run_marked_and_counted_whole(cli, vllm_python, wide_llama, tmp_path):
    folder = shutil.copytree(wide_llama, tmp_path / "awq")
    rounded, original = quantise(folder), AutoModelForCausalLM.from_pretrained(wide_llama)
    output = cli.run(*models(folder), *ADMISSIONS, "--vllm-python", vllm_python)
    (record,), samples = cli.folder.manifest().models, cli.samples().head(8)
    assert (record.size, record.quantisation, record.dtype) == (original.num_parameters(), "awq", "bfloat16")
    assert ("quantised" in cli.row("discrimination", "Q")["flags"], "quantised, awq" in cli.page) == (True, True)
    assert ("intervals leave out rounding" in output, cli.folder.manifest().rechecked) == (True, 0)

    def distance(model):
        pairs = samples.select("prompt", "options").iter_rows()
        expected = [forward_logprobs(model, make_tokenizer(), *each) for each in pairs]
        return np.abs(np.array(samples["logprobs"].to_list()) - expected).mean()

    assert distance(rounded) < min(0.05, distance(original) / 3)


def test_reasoning_is_answered_as_it_ends_and_a_closed_thought_is_written_no_further(
    vllm_python, wide_llama, monkeypatch
):
    monkeypatch.setattr("selfcorrect.engine.vllm.settings._SEQUENCES", 4)
    engine = VllmEngine(Launch(wide_llama, "float32", python=vllm_python), load_chat(wide_llama))
    steps = list(engine.answer([think(f"Who is {number}?", 20) for number in range(60)]))
    assert sum(map(len, steps[: len(steps) // 2])) > 10
    closes = SimpleNamespace(mark="</think>", last_tokens=frozenset(range(512)), is_in_last_of=lambda it: len(it) > 3)
    monkeypatch.setattr(engine.chat, "thought_end", lambda _: closes)
    engine.meter.reset()
    closed = answers(engine, [think(f"Who is {number}?", 1500) for number in range(8)])
    assert ({each.cut_off for each in closed}, engine.meter.tokens < 1500) == ({False}, True)
    assert_equal_to_forward_pass(closed, wide_llama)
    engine.stop()


def test_check_holds_vllm_to_a_plain_forward_pass(cli, vllm_python, wide_llama):
    options = "--vllm-python", vllm_python, "--no-compile", "--json"
    report = json.loads(cli("check", "--model", wide_llama, *options).stdout)
    assert {path: each["status"] for path, each in report["paths"].items()} == {
        "scoring": "agrees",
        "reasoning": "agrees",
    }
    assert (report["engine"].startswith("vLLM 0."), 0 < report["largest_difference"] < 1e-3) == (True, True)


def test_too_little_memory_says_what_to_do(vllm_python, wide_llama, monkeypatch):
    monkeypatch.setattr("selfcorrect.engine.vllm.settings._CPU_CACHED_TOKENS", 2**50)
    engine = VllmEngine(Launch(wide_llama, "float32", python=vllm_python, memory_bytes=2**50), load_chat(wide_llama))
    with pytest.raises(MemoryError, match=r"too little memory\. Give more --shards"):
        deque(engine.answer([ask("Who?")]))
