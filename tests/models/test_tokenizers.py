import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from selfcorrect.common.errors import ModelError
from selfcorrect.common.files import digest
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.chat.tokenizers import load_chat
from tests.models.measuring import found, keeps_answers, saved
from tests.support.tiny import CHATML, answers, ask, edit_json, make_tokenizer, save_adapter, save_model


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


@pytest.mark.parametrize(
    ("control", "has_config", "pieces"), [("<SPECIAL_999>", True, 2), ("<SPECIAL_999>", False, 2), ("<other>", True, 1)]
)
def test_only_a_tekken_vocabulary_gets_tekkens_rule_for_splitting(tmp_path, control, has_config, pieces):
    # transformers mends only vocabularies of over 100,000 tokens.
    backend = Tokenizer(models.WordLevel({str(number): number for number in range(100_001)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=control).save_pretrained(tmp_path)
    if has_config:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3", "transformers_version": "4.50.0"}))
    assert len(load_chat(tmp_path).encode(["12"])[0]) == pieces


def test_only_a_model_whose_handling_was_corrected_leaves_its_stored_answers(tmp_path):
    def keeps_answers(folder):
        (model,) = resolve([str(folder)])
        return model.fingerprint("float32") == digest(model.source.identity[0], "float32", 1)

    folder = save_model(tmp_path / "model", num_hidden_layers=1)
    assert keeps_answers(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHATML}))
    assert not keeps_answers(folder)
    (folder / "chat_template.jinja").write_text(
        CHATML.replace("<|end|>", "{{ '<|eos|>' if loop.last else '<|end|>' }}")
    )
    assert not keeps_answers(folder)


def save_under_class(folder, name, **parts):
    """Save a tokenizer.json with these parts, beside a tokenizer_config.json that names a class."""
    tokenizer = make_tokenizer()
    for part, value in parts.items():
        setattr(tokenizer.backend_tokenizer, part, value)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, unk_token="<|eos|>")
    return folder


def splitting(first):
    return pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(add_prefix_space=False)])


SPACES_APART = splitting(pre_tokenizers.Split(Regex(" "), "isolated"))


def test_an_adapter_that_changes_nothing_answers_as_its_base_whatever_class_its_tokenizer_names(tmp_path):
    base = save_model(tmp_path / "base", "olmo2", num_hidden_layers=1)
    adapter = save_adapter(tmp_path / "adapter", base, init_lora_weights=True)
    results = []
    for folder in (base, adapter):
        model = found(save_under_class(folder, "GPT2Tokenizer", pre_tokenizer=SPACES_APART))
        results += answers(model.source.load("float32", Device(1, 10**9)), [ask("Who was not able to do it?")])
    assert results[1].logprobs == pytest.approx(results[0].logprobs, abs=1e-5)
    assert (keeps_answers(found(base)), found(adapter).checkpoint.special_handling) == (True, ["tokenizer.json"])


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("GPT2Tokenizer", {"pre_tokenizer": SPACES_APART}),
        ("GPT2Tokenizer", {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}),
        ("GPT2Tokenizer", {"normalizer": normalizers.NFKC()}),
        ("GPT2Tokenizer", {"decoder": decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])}),
        ("Qwen2Tokenizer", {}),
        ("GemmaTokenizer", {}),
    ],
)
def test_tokens_are_those_of_tokenizer_json(name, parts, tmp_path):
    chat = load_chat(save_under_class(tmp_path, name, **parts))
    file, text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), " It is \ufb01ne, cafe\u0301.<|end|>yes"
    (tokens,) = chat.encode([text])
    assert (tokens, chat.text_after(tokens, 0)) == (file.encode(text).ids, file.decode(tokens))
    assert chat.special_handling == ["tokenizer.json"]


def test_a_class_that_agrees_with_tokenizer_json_keeps_its_stored_answers(tmp_path):
    assert keeps_answers(found(save_under_class(saved(tmp_path), "GPT2Tokenizer")))


def test_a_file_that_sets_digits_apart_keeps_the_blank_line_before_a_list_whole(tmp_path):
    # As SmolLM2's does. Its class splits the blank line in two, and agrees with the file on most other texts.
    vocabulary = {token: number for number, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    backend = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = splitting(pre_tokenizers.Digits(True)), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert load_chat(tmp_path).encode(["\n\n1"]) == [[vocabulary["ĊĊ"], vocabulary["1"]]]
