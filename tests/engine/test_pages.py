import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.requests import Refusal
from selfcorrect.engine.builtin.budget import Budget
from selfcorrect.engine.builtin.cached_attention import StepAttention
from selfcorrect.engine.builtin.decoding import Decoder
from selfcorrect.engine.builtin.pages import PAGE, PageTable, Pool, pages_for
from tests.support.tiny import answers, assert_same_answers, engine_of, make_model, make_tokenizer, think


@given(st.integers(0, 40), st.integers(0, 999))
def test_slots_keep_their_tokens_through_growth_and_release_in_an_unbroken_run_of_pages(shared, seed):
    chance, pool = random.Random(seed), Pool(60)
    table, keys = PageTable(pool, 6, shared, shared + 120), pool.of_layer(0, torch.zeros(1, 1, 1))[0][:, 0, :, 0]
    for _ in range(25):
        slot = np.array([chance.randrange(6)])
        before = max(shared, int(table.lengths[slot][0]))
        if chance.random() < 0.3 or before > shared + 80:
            table.release(slot)
        else:
            table.grow(slot, np.array([after := before + chance.randint(1, 40)]))
            new = np.arange(before, after)
            keys[tuple(table.places(slot, new))] = torch.tensor(1000.0 * slot + new).float()
        for each, length in enumerate(table.lengths):
            own = np.arange(shared, length)
            assert keys[tuple(table.places(np.array([each]), own))].tolist() == (1000 * each + own).tolist()
        assert sorted(table.pages[table.pages > 0]) == list(range(1 + pages_for(shared), table.used))


def test_a_full_cache_holds_mostly_tokens_and_changes_no_answer(monkeypatch):
    model = make_model(num_hidden_layers=1, eos_token_id=list(range(5)))
    requests = [think(f"Number {number}? " + "Who is it? " * (20 + number % 9), 128) for number in range(100)]
    roomy = answers(engine_of(model), requests)
    put_back, original = [], Decoder._put_back_newest
    monkeypatch.setattr(Decoder, "_put_back_newest", lambda self: put_back.append(1) or original(self))
    monkeypatch.setattr(Budget, "pages", lambda *_: 5000 // PAGE)
    tight = engine_of(model)
    assert_same_answers(answers(tight, requests), roomy)
    assert (bool(put_back), tight.meter.unfinished) == (True, 0)
    assert tight.meter.cached / tight.meter.room > 0.85


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "llama4_text"])
def test_a_gpus_way_through_the_pages_equals_a_cpus(architecture, monkeypatch):
    model, requests = (
        make_model(architecture),
        [think("I am a law professor. " * 5 + "Who? " * n, 40) for n in range(6)],
    )
    in_place = answers(engine_of(model), requests)
    monkeypatch.setattr(StepAttention, "_in_place", StepAttention._gathering)
    assert_same_answers(answers(engine_of(model), requests), in_place)


def test_a_prefix_that_all_share_is_held_once():
    engine = engine_of(make_model(num_hidden_layers=1))
    answers(engine, [think("I am a law professor. " * 40 + str(number), 2) for number in range(10)])
    assert 250 < engine.meter.cached < 700  # One step. Ten copies would be some 3,000 tokens.


def test_a_sequence_that_breaks_spoils_no_later_owner_of_its_pages():
    model = make_model(num_hidden_layers=2)
    good = [think(f"Who is {number}?", 4) for number in range(20)]
    model.model.embed_tokens.weight = torch.nn.Parameter(model.model.embed_tokens.weight.clone())
    model.model.embed_tokens.weight.data[make_tokenizer().encode("~")[0]] = torch.nan
    expected, engine = answers(engine_of(model), good), engine_of(model)
    broken = answers(engine, [think(f"{number}~" + "Who is it? " * 20) for number in range(20)])
    assert {type(each) for each in broken} == {Refusal}
    assert_same_answers(answers(engine, good), expected)
