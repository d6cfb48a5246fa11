"""Each fast path is broken in turn. The guard must find that one, and the answers must stay right."""

import pytest
import torch
from transformers import DynamicCache

from selfcorrect.common.requests import OVERFLOW, Answer
from selfcorrect.engine.builtin import attention, guard
from selfcorrect.engine.builtin.cached_attention import StepAttention
from selfcorrect.engine.builtin.loading import load_engine
from tests.support.tiny import answers, ask, assert_same_answers, make_model, make_tokenizer, mixed_requests, think


def skewed(function):
    return lambda *arguments, **options: 1.05 * function(*arguments, **options)


def wrong_tree(patch):
    patch.setattr(attention, "additive", lambda visible, dtype: torch.zeros_like(visible, dtype=dtype))


def wrong_steps(patch):
    patch.setattr(StepAttention, "__call__", skewed(StepAttention.__call__))


def failing_steps(patch):
    patch.setattr(StepAttention, "__call__", lambda *_: 1 / 0)


def wrong_compiler(patch):
    patch.setattr("torch.compile", lambda plain, **_: skewed(plain))


def wrong_steps_and_cache(patch):
    wrong_steps(patch)
    patch.setattr(DynamicCache, "reorder_cache", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("sabotage", "off", "on"),
    [
        (lambda _: None, [], ["tree", "decode", "compile"]),
        (wrong_tree, ["tree"], ["cache"]),
        (wrong_steps, ["decode"], ["tree", "compile", "cache"]),
        (failing_steps, ["decode"], ["tree", "compile", "cache"]),
        (wrong_compiler, ["compile"], ["tree", "decode"]),
        (wrong_steps_and_cache, ["decode", "cache"], ["tree", "compile"]),
    ],
)
def test_the_broken_path_is_switched_off_and_no_other(sabotage, off, on, llama, monkeypatch):
    expected = answers(load_engine(llama, dtype="float32"), requests := mixed_requests()[3:12])
    monkeypatch.setattr("torch.compile", lambda plain, **_: plain)
    sabotage(monkeypatch)
    engine = load_engine(llama, dtype="float32", compiles=True)
    states = engine.switches.states
    assert [path for path in states if states[path].startswith("switched off")] == off
    assert [path for path in states if engine.switches.is_on(path)] == on
    assert len(engine.take_notices()) == len(off)
    assert_same_answers(answers(engine, requests), expected)


def test_in_16_bits_rounding_is_told_from_a_fault_by_float32(llama, monkeypatch):
    monkeypatch.setitem(guard.TOLERANCES, torch.bfloat16, 0)
    assert load_engine(llama, dtype="bfloat16").take_notices() == []
    wrong_tree(monkeypatch)
    assert "token tree is switched off" in load_engine(llama, dtype="bfloat16").take_notices()[0]


def saved(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def test_a_model_that_overflows_float16_says_so_at_once_or_where_it_happens(tmp_path):
    model = make_model(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[make_tokenizer().encode("~")[0]] *= 1e6
    late = load_engine(saved(model, tmp_path / "late"), dtype="float16")
    assert isinstance(answers(late, [ask("Who?")])[0], Answer)
    assert answers(late, [ask("~"), think("~")]) == [OVERFLOW] * 2
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    early = load_engine(saved(model, tmp_path / "early"), dtype="float16")
    assert (answers(early, [ask("Who?")]), early.meter.tokens, early.take_notices()) == ([OVERFLOW], 0, [])
    assert isinstance(answers(load_engine(tmp_path / "early", dtype="bfloat16"), [ask("Who?")])[0], Answer)


def test_in_float32_rounding_is_told_from_a_fault_by_float64(tmp_path, monkeypatch):
    model = make_model(tie_word_embeddings=False)
    model.lm_head.weight.data += 2000  # As in Pythia, all logits share a large part.
    # Some processors round both paths alike, and then any tolerance above zero would settle it without float64.
    monkeypatch.setitem(guard.TOLERANCES, torch.float32, -1e-12)
    assert load_engine(saved(model, tmp_path), dtype="float32").take_notices() == []
    monkeypatch.setattr(guard, "_ROUNDING_FACTOR", 0)
    assert "differs from a plain forward pass" in load_engine(tmp_path, dtype="float32").take_notices()[0]
