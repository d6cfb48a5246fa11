import json
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from selfcorrect.common.errors import InputError
from selfcorrect.engine.contract import Device
from selfcorrect.engine.vllm.source import Vllm
from tests.models.measuring import found, keeps_answers, saved, small
from tests.support.tiny import answers, make_tokenizer, save_adapter, think

MANY = list(range(200))


def listing(folder, tokens, name="generation_config.json"):
    (folder / name).write_text(json.dumps({"eos_token_id": tokens}))
    return folder


def written(folder):
    (answer,) = answers(found(folder).source.load("float32", Device(1, 10**9)), [think("Who?", 30)])
    return answer.reasoning, answer.cut_off


@pytest.mark.parametrize("place", ["weights", "base of an adapter", "adapter", "adapter's config.json", "run"])
def test_an_end_token_ends_the_turn_wherever_it_is_listed(place, tmp_path):
    model = base = saved(tmp_path / "run/checkpoint-5", tokenizer=place != "run")
    if "adapter" in place:
        model = save_adapter(tmp_path / "adapter", base, init_lora_weights=True)
    if place == "run":
        make_tokenizer().save_pretrained(base.parent)
    before, name = written(model), "config.json" if "config" in place else "generation_config.json"
    listing({"base of an adapter": base, "run": base.parent}.get(place, model), MANY, name)
    expected = written(saved(tmp_path / "in config.json", small(eos_token_id=MANY)))
    assert written(model) == expected != before


def test_vllm_is_given_the_same_end_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.engine.vllm.engine.VllmEngine.guard", lambda _: None)
    source = Vllm(found(listing(saved(tmp_path), 77)).checkpoint)
    assert source.load("float32", Device(1, 10**9))._stop_tokens == {0, 3, 77}


def test_only_end_tokens_that_add_to_the_others_leave_stored_work(tmp_path):
    def identities(tokens):
        model = found(listing(tmp_path, tokens))
        checkpoint = model.checkpoint
        return SimpleNamespace(
            keeps=keeps_answers(model),
            answers=(model.fingerprint("float32"), Vllm(checkpoint).identity),
            supervised=checkpoint.identity_in_training(writes=False),
            rl=checkpoint.identity_in_training(writes=True),
        )

    saved(tmp_path, small(eos_token_id=[0, 9]))
    known, one, other = map(identities, ([0, 3, 9, -1, 512], 77, [78]))
    assert (known.keeps, one.keeps, known.supervised == one.supervised, known.rl == one.rl) == (
        True,
        False,
        True,
        False,
    )
    assert all(len(set(map(str, each))) == 3 for each in zip(known.answers, one.answers, other.answers, strict=True))


@pytest.mark.parametrize("text", ["{", "[]", '{"eos_token_id": "<|end|>"}'])
def test_end_tokens_that_cannot_be_read_are_refused(text, tmp_path):
    (saved(tmp_path) / "generation_config.json").write_text(text)
    assert "its generation_config.json" in found(tmp_path).problem


def test_a_hub_models_end_tokens_are_fetched_and_never_assumed(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFCORRECT_CACHE", str(tmp_path / "cache"))
    hub.publish_model("lab/tiny", listing(saved(tmp_path / "model"), 77))
    checkpoint = found("lab/tiny").checkpoint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert checkpoint.further_end_tokens == found("lab/tiny").checkpoint.further_end_tokens == [77]
    (checkpoint.weights.folder() / "generation_config.json").unlink()
    with pytest.raises(InputError, match="nor whole in the cache"):
        found("lab/tiny")
