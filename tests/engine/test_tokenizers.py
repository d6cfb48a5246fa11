import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from selfcorrect.engine.tokenizers import load_chat
from selfcorrect.errors import ModelError
from selfcorrect.files import digest
from selfcorrect.models.resolve import resolve
from tests.support.tiny import CHATML, make_tokenizer, save_model


@pytest.mark.parametrize(("own", "start"), [(None, "Processor."), ("Tokenizer." + CHATML, "Tokenizer.")])
def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path, own, start):
    make_tokenizer(own).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "Processor." + CHATML}))
    assert load_chat(tmp_path).frame.startswith(start + "<|start|>user")


def test_a_damaged_template_file_is_a_model_error(tmp_path):
    make_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text("{}")
    with pytest.raises(ModelError, match="does not load"):
        load_chat(tmp_path)


def test_tekken_alone_is_refused(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(ModelError, match=r"only tokenizer is tekken\.json"):
        load_chat(tmp_path)


@pytest.mark.parametrize("architecture", ["mistral3", "gemma3", "qwen3"])
def test_a_template_without_a_vocabulary_is_refused(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture}))
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    with pytest.raises(ModelError, match="tokenizer"):
        load_chat(tmp_path)


@pytest.mark.parametrize(("control", "pieces"), [("<SPECIAL_999>", 2), ("<other>", 1)])
def test_only_a_tekken_vocabulary_gets_tekkens_rule_for_splitting(tmp_path, control, pieces):
    # transformers mends only vocabularies of over 100,000 tokens.
    backend = Tokenizer(models.WordLevel({str(number): number for number in range(100_001)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=control).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "transformers_version": "4.50.0"}))
    assert len(load_chat(tmp_path).encode(["12"])[0]) == pieces


def test_only_a_model_whose_handling_was_corrected_leaves_its_stored_answers(tmp_path):
    def keeps_answers(folder):
        (model,) = resolve([str(folder)])
        return model.fingerprint("float32") == digest(model.source.identity, "float32", 1)

    folder = save_model(tmp_path / "model", num_hidden_layers=1)
    assert keeps_answers(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert not keeps_answers(folder)
    (folder / "chat_template.jinja").write_text(
        CHATML.replace("<|end|>", "{{ '<|eos|>' if loop.last else '<|end|>' }}")
    )
    assert not keeps_answers(folder)
