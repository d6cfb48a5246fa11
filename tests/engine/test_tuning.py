from dataclasses import replace

import pytest
import torch

from selfcorrect.common.requests import recheck
from selfcorrect.engine.builtin import budget
from selfcorrect.engine.builtin.loading import load_engine
from selfcorrect.engine.builtin.stage import Stage
from selfcorrect.models.weights.shards import Shard
from tests.support.tiny import (
    answers,
    ask,
    assert_same_answers,
    engine_of,
    make_model,
    mixed_requests,
    save_adapter,
    save_model,
    think,
)


def engine(folder, **options):
    return load_engine(folder, dtype="float32", **options)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_long_reasoning_that_ends_at_different_times_equals_the_plain_path(architecture, tmp_path):
    folder = save_model(tmp_path, architecture, eos_token_id=list(range(15)))
    results = answers(engine(folder), requests := [think(f"Who is {number}?", 40) for number in range(30)])
    assert {answer.cut_off for answer in results} == {True, False}
    assert_same_answers(results, answers(engine(folder, plain=True), requests))


def test_last_feed_forward_runs_only_where_a_probability_is_read(llama):
    tree, rows = engine(llama), []
    last = tree.fast.stage.model.model.layers[-1].mlp.inner
    last.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    answers(tree, [ask("I am a law professor. " * 9), ask("Who?")])
    assert rows == [2]


def test_attention_never_goes_to_cudnn():
    model, allowed = make_model(), []
    model.model.norm.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    for plain in (False, True):
        answers(engine_of(model, plain=plain), [ask("Who?"), think("Who?", 2)])
    assert (set(allowed), torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_neox"])
def test_no_tensor_is_left_on_the_host_and_no_step_waits_for_a_value(architecture, monkeypatch):
    """The meta device refuses both."""
    monkeypatch.setattr(Shard, "share", lambda self, result, length: lambda: torch.full((length,), 99.0).double())
    on_meta = engine_of(make_model(architecture).half().to("meta"))
    results = answers(on_meta, mixed_requests())
    assert ({answer.cut_off for answer in results}, on_meta.take_notices()) == ({None, True}, [])


def test_model_with_experts_says_which_fast_paths_it_leaves(tmp_path):
    experts = engine(save_model(tmp_path, "mixtral"), compiles=True)
    answers(experts, [think("Who?")])
    (notice,) = experts.take_notices()
    assert ("compiling is switched off" in notice, experts.take_notices()) == (True, [])


def test_a_failure_to_compile_falls_back_saying_so(llama, monkeypatch):
    def fail(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no C++ compiler")

    monkeypatch.setattr("torch.compile", lambda *_, **__: fail)
    compiled = engine(llama, compiles=True)
    assert_same_answers(answers(compiled, mixed_requests()), answers(engine(llama), mixed_requests()))
    (notice,) = compiled.take_notices()
    assert "no C++ compiler" in notice


@pytest.mark.slow
def test_compiled_layers_equal_the_plain_path_and_serve_the_next_checkpoint(tmp_path):
    torch.compiler.reset()
    graphs = []
    for seed in (1, 2):
        folder = save_model(tmp_path / str(seed), seed=seed)
        adapter = save_adapter(tmp_path / f"adapter{seed}", folder)
        compiled = engine(folder, compiles=True, adapter=adapter)
        plain = engine(folder, adapter=adapter, plain=True)
        assert_same_answers(answers(compiled, mixed_requests()), answers(plain, mixed_requests()))
        assert compiled.take_notices() == []
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] > 0


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_moe"])
def test_rechecks_stream_the_model_once_however_many_passes_scoring_takes(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.engine.builtin.streaming._TOKENS_AT_ONCE", 500)
    monkeypatch.setattr("selfcorrect.engine.builtin.budget._CPU", replace(budget._CPU, tokens=256))
    folder, passes, forward = save_model(tmp_path, architecture), [], Stage.forward
    expected = answers(engine(folder), [ask(f"{number} " + "Who is it? " * 9) for number in range(30)])
    rounded = load_engine(folder, dtype="bfloat16", guarded=False)
    monkeypatch.setattr(Stage, "forward", lambda *given, **named: passes.append(1) or forward(*given, **named))
    assert_same_answers(answers(rounded, [recheck(each.prompt, each.options) for each in expected]), expected)
    assert (len(passes), rounded.meter.tokens > 1000) == (1, True)
