import json
import shutil

import pytest

from selfcorrect import Checkpoints
from selfcorrect.common.errors import InputError, ModelError
from selfcorrect.engine.contract import Device
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.naming import family_in
from tests.support.tiny import CHATML, make_model, save_adapter, save_model


def fingerprint(name, dtype="float32"):
    return resolve([str(name)])[0].fingerprint(dtype)


def test_fingerprint_follows_all_that_changes_an_answer_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("selfcorrect.models.contents._MIN_AGE_SECONDS", -1)
    folder = save_model(tmp_path / "a")
    seen = [fingerprint(folder), fingerprint(folder, "bfloat16")]
    copy = shutil.copytree(folder, tmp_path / "b")
    (copy / "generation_config.json").write_text("{}")
    assert fingerprint(copy) == seen[0]
    seen += [fingerprint(save_adapter(tmp_path / "adapter", folder, seed)) for seed in (1, 2)]
    seen += [fingerprint(save_model(folder, seed=1)), fingerprint(tmp_path / "adapter")]
    seen.append(fingerprint(save_model(folder, seed=1, template=CHATML + " ")))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text() + " ")
        seen.append(fingerprint(folder))
    monkeypatch.setattr("selfcorrect.engine.resolve.ENGINE_VERSION", 0)
    seen.append(fingerprint(folder))
    assert len(set(seen)) == 11


def test_weights_that_change_after_planning_are_not_measured_under_the_old_name(tmp_path):
    (model,) = resolve([str(save_model(tmp_path))])
    save_model(tmp_path, seed=1)
    with pytest.raises(ModelError, match="changed after the sweep was planned"):
        model.source.load("float32", Device(1, 10**9))


def test_size_comes_from_the_weights(llama):
    assert resolve([str(llama)])[0].size == make_model().num_parameters()


@pytest.mark.parametrize(
    ("repo", "family"),
    [("x/SmolLM2-1.7B-Instruct", "SmolLM2"), ("x/OLMo-2-0425-1B-RLVR1", "OLMo-2"), ("x/Qwen2.5-0.5B", "Qwen2.5")],
)
def test_family_in_a_name(repo, family):
    assert family_in(repo) == family


def test_hub_ladder_is_resolved_without_downloading_weights(hub, ladder):
    hub.publish_model("lab/Tiny-1M-DPO", ladder[0])
    hub.publish_model("lab/Tiny-1M", ladder[2], "step_100")
    hub.publish_model("lab/Tiny-1M", ladder[1], "step_50")
    found = resolve([Checkpoints("lab/Tiny-1M", start="lab/Tiny-1M-DPO")])
    assert [(model.step, model.family) for model in found] == [(0, "Tiny"), (50, "Tiny"), (100, "Tiny")]
    assert [model.fingerprint("float32") for model in found] == [fingerprint(folder) for folder in ladder[:3]]
    assert hub.weights_served() == []


def test_downloaded_model_is_found_offline_with_the_same_fingerprint(hub, llama, monkeypatch):
    import huggingface_hub

    hub.publish_model("lab/tiny", llama)
    (online,) = resolve(["lab/tiny"])
    huggingface_hub.hf_hub_download("lab/tiny", "model.safetensors", revision=online.checkpoint.weights.commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fingerprint("lab/tiny") == online.fingerprint("float32")
    with pytest.raises(InputError, match="hub cannot be reached"):
        resolve(["lab/other"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/tiyn", "neither a folder nor a model"),
        ("lab/tiny@step_7", "no revision 'step_7'"),
        ("./nowhere", "there is no folder"),
        ("a/b/c", "there is no folder"),
        ("", "name is empty"),
    ],
)
def test_unknown_models_and_revisions(name, message, hub, llama):
    hub.publish_model("lab/tiny", llama)
    with pytest.raises(InputError, match=message):
        resolve([name])


def test_code_in_a_models_folder_is_never_run(tmp_path):
    save_model(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "cannot build a causal language model" in resolve([str(tmp_path)])[0].problem
    assert not (tmp_path / "ran").exists()
