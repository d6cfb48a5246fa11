import json

import pytest

from selfcorrect.engine.contract import Device
from tests.models.measuring import assert_runs_as, found, keeps_answers, notes, saved, small
from tests.support.tiny import CHATML, answers, ask, make_tokenizer, save_adapter

OWN = "Own." + CHATML
IN_JSON = json.dumps({"chat_template": OWN})


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def frame(folder):
    return found(folder).checkpoint.chat().frame


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.json", IN_JSON),
        ("processor_config.json", IN_JSON),
        ("additional_chat_templates/default.jinja", OWN),
        ("additional_chat_templates/sft.jinja", OWN),
        ("../chat_template.jinja", OWN),
    ],
)
def test_a_template_is_used_wherever_it_lies_and_is_in_the_fingerprint(file, text, tmp_path):
    (folder := saved(tmp_path / "checkpoint-5")).joinpath("chat_template.jinja").unlink()
    fingerprints = {found(folder).fingerprint("float32")}
    for start in ("Own.", "Edited."):
        write(folder / file, text.replace("Own.", start))
        assert frame(folder).startswith(start + "<|start|>user")
        fingerprints.add(found(folder).fingerprint("float32"))
    assert (len(fingerprints), len(found(folder).checkpoint.special_handling)) == (3, 1)


def test_templates_that_are_not_used_change_no_answer_and_a_rival_is_named(tmp_path):
    before = found(saved(tmp_path)).fingerprint("float32")
    write(tmp_path / "additional_chat_templates/tool_use.jinja", OWN)
    assert notes(tmp_path) == ""
    write(tmp_path / "processor_config.json", IN_JSON)
    assert "processor_config.json is not used: the one in chat_template.jinja is" in notes(tmp_path)
    assert found(tmp_path).fingerprint("float32") == before


def test_several_templates_without_a_default_are_refused(tmp_path):
    (saved(tmp_path) / "chat_template.jinja").unlink()
    for name in ("rag", "tool_use"):
        write(tmp_path / f"additional_chat_templates/{name}.jinja", OWN)
    assert "rag, tool_use, and none is the default" in found(tmp_path).problem


def test_the_tokenizer_may_be_in_the_runs_folder_only(tmp_path):
    folder = saved(tmp_path / "global_step_100/actor/huggingface", tokenizer=False)
    make_tokenizer(OWN).save_pretrained(tmp_path)
    model = assert_runs_as(folder, small())
    assert (model.step, model.notes[0], frame(folder)[:4]) == (100, f"Its tokenizer is the one in {tmp_path}.", "Own.")
    make_tokenizer(CHATML).save_pretrained(tmp_path)
    assert found(folder).fingerprint("float32") != model.fingerprint("float32")


def test_a_folder_that_is_no_checkpoint_takes_no_template_from_its_parent(tmp_path):
    (saved(tmp_path / "pythia") / "chat_template.jinja").unlink()
    write(tmp_path / "chat_template.jinja", OWN)
    assert frame(tmp_path / "pythia").startswith("User:")


def test_an_adapter_takes_the_nearest_template(tmp_path):
    folder = save_adapter(tmp_path / "run/checkpoint-5", saved(tmp_path / "base"))
    make_tokenizer().save_pretrained(folder.parent)
    assert keeps_answers(found(folder))
    write(folder.parent / "chat_template.jinja", "Run." + CHATML)
    assert (frame(folder)[:4], keeps_answers(found(folder))) == ("Run.", False)
    write(folder / "chat_template.jinja", OWN)
    (answer,) = answers(found(folder).source.load("float32", Device(1, 10**9)), [ask("Who?")])
    assert answer.prompt.startswith("Own.")


def test_an_adapters_tokenizer_without_a_template_gets_its_bases(tmp_path):
    folder = save_adapter(tmp_path / "adapter", saved(tmp_path / "base"))
    make_tokenizer(None).save_pretrained(folder)
    assert (frame(folder)[:9], found(folder).checkpoint.special_handling) == ("<|start|>", ["chat template"])
