import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from selfcorrect.common.errors import ModelError
from selfcorrect.common.requests import Message
from selfcorrect.engine.resolve import resolve
from selfcorrect.models.weights.shards import layer_list
from selfcorrect.training.examples import Example
from selfcorrect.training.sizes import healing, making, pruning
from selfcorrect.training.sizes.job import SizeJob, healing_settings
from selfcorrect.training.sizes.shapes import CUTTABLE, Anatomy, Shape
from selfcorrect.training.sizes.text import HealingText, read_text_to_heal
from tests.support.tiny import CORPUS, make_model, save_model

TEXTS = [Example((), line) for line in CORPUS.splitlines()] + [Example((Message("user", "Who?"),), "The student.")]
TOKENS = torch.arange(4, 40)[None]


def job_for(folder, root, share, way="width", tokens=512):
    base = resolve([str(folder)])[0].checkpoint
    about = dict.fromkeys(("name", "base_name", "text_name", "text_hash", "family"), "x")
    size, settings = round(share * base.footprint.parameters), healing_settings(tokens, "float32", 0)
    how = {"size": size, "way": way, "tokens": tokens, "settings": settings}
    return SizeJob(kind="size", base=base, examples=TEXTS, root=root, **about, **how)


@pytest.mark.parametrize("architecture", [*sorted(CUTTABLE), "gemma3"])
def test_what_is_saved_is_the_model_that_was_cut(architecture, tmp_path, monkeypatch):
    """So deep a cut takes layers and units."""
    job, seen = job_for(save_model(tmp_path / "parent", architecture), tmp_path, 0.64), []
    prune = making.prune

    def watched(model, *rest):
        prune(model, *rest)
        seen.append(model(TOKENS, use_cache=False).logits.detach())

    monkeypatch.setattr(making, "prune", watched)
    monkeypatch.setattr(making.Healer, "take_step", lambda *_: 0)
    making.make(job)
    model = AutoModelForCausalLM.from_pretrained(job.checkpoint(), attn_implementation="eager")
    assert model.num_parameters() == pytest.approx(job.size, rel=0.05)
    assert model.config.num_hidden_layers < 4
    torch.testing.assert_close(model(TOKENS).logits, seen[0], atol=1e-3, rtol=0)


def test_the_parent_leaves_its_device_and_is_cut_from_main_memory(llama, tmp_path, monkeypatch):
    """A numbered CPU stands for the GPU."""
    monkeypatch.setattr("selfcorrect.training.workers.own_device", lambda: torch.device("cpu", 0))
    read_model, devices, at_the_cut = making.read_model, weakref.WeakKeyDictionary(), []

    def read(*arguments):
        devices[model := read_model(*arguments)] = arguments[-1]
        return model

    def stop(*_):
        at_the_cut.extend(devices.values())
        raise KeyboardInterrupt

    monkeypatch.setattr(making, "read_model", read)
    monkeypatch.setattr(making, "cut", stop)
    with pytest.raises(KeyboardInterrupt):
        making.make(job := job_for(llama, tmp_path, 0.8))
    assert at_the_cut == [torch.device("cpu")]
    assert job.narrowing_bytes == (4 + 5) * 4 * 64**2


@pytest.mark.parametrize("architecture", ["llama", "phi3", "gpt_neox"])
def test_idle_layers_and_units_are_the_ones_that_go(architecture):
    model = make_model(architecture)
    with torch.no_grad():
        for number, layer in enumerate(layer_list(model)):
            pruning._linears(layer)[1].weight[:, number % 2 :: 2] = 0
        for weight in layer_list(model)[2].parameters():
            weight.zero_()
        with pruning.measuring_influence(model) as influence:
            before = model(TOKENS).logits
        pruning.prune(model, Shape(3, 32), influence, [lambda: model(TOKENS, use_cache=False)])
        torch.testing.assert_close(model(TOKENS, use_cache=False).logits, before, atol=1e-4, rtol=0)


def test_refitted_weights_are_those_of_a_plain_ridge_regression():
    torch.manual_seed(0)
    units, weight = torch.randn(200, 24).double() @ torch.randn(24, 24).double(), torch.randn(5, 24).double()
    gram = units.T @ units
    kept, fitted = pruning.fewer_units(weight, gram, 10)
    damped = gram + pruning._DAMPING * gram.diagonal().diag()
    torch.testing.assert_close(fitted, torch.linalg.solve(damped[kept][:, kept], damped[kept] @ weight.T).T)


def test_packed_texts_are_read_as_if_each_were_alone(llama):
    model, chat = AutoModelForCausalLM.from_pretrained(llama), resolve([str(llama)])[0].checkpoint.chat()
    rows = healing.pack(TEXTS, chat, 1, 20, "")
    _, start, end = (rows.positions_RT[0] == 0).nonzero()[:3, 0].tolist()
    packed = model(**rows.inputs(0)).logits[0, start:end]
    torch.testing.assert_close(packed, model(rows.tokens_RT[:, start:end]).logits[0], atol=1e-4, rtol=0)


def test_divergence_is_the_whole_kl_where_the_likeliest_tokens_hold_all():
    torch.manual_seed(0)
    theirs, ours = torch.randn(2, 7, 100) - 30 * (torch.arange(100) >= 64)
    likeliest = theirs.log_softmax(-1).topk(64)
    plain = (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean()
    targets = healing.Targets(likeliest.indices[None], likeliest.values[None])
    torch.testing.assert_close(healing.divergence(ours, targets, 0), plain)


@pytest.mark.slow
def test_healing_learns_and_an_interrupted_one_ends_the_same(llama, tmp_path, monkeypatch):
    whole = job_for(llama, tmp_path / "whole", 0.8, tokens=12 * 512)
    making.make(whole)
    curve = [value for _, value in whole.progress().curves["kl"]]
    assert max(curve[-3:]) < 0.8 * curve[0]
    steps, take_step = [], healing.Healer.take_step

    def interrupted(self, step):
        steps.append(step)
        if steps == [1, 2, 3, 4, 5]:
            raise KeyboardInterrupt
        return take_step(self, step)

    monkeypatch.setattr(healing.Healer, "take_step", interrupted)
    monkeypatch.setattr(making, "_SAVE_SECONDS", 0)
    broken = replace(whole, root=tmp_path / "broken")
    with pytest.raises(KeyboardInterrupt):
        making.make(broken)
    monkeypatch.setattr(making, "read_parent", None)
    making.make(broken)
    assert steps == [*range(1, 6), *range(5, 13)]
    assert broken.progress() == whole.progress()
    torch.testing.assert_close(*(load_file(each.checkpoint() / "model.safetensors") for each in (whole, broken)))


@given(st.integers(16, 80), st.integers(8, 64), st.floats(0.3, 0.95), st.sampled_from(["width", "depth"]))
def test_any_size_of_a_realistic_shape_is_met(layers, heads, share, cut):
    width = 64 * heads
    anatomy = Anatomy(Shape(layers, 3 * width), 32_000 * width // 8, 3 * width**2, 3 * width)
    size = round(share * anatomy.parameters(anatomy.shape))
    shape = anatomy.cut_to(size, cut)
    assert anatomy.parameters(shape) == pytest.approx(size, rel=0.05)
    assert shape.layers <= layers - (cut == "depth")
    assert shape.units <= 3 * width


def test_size_below_the_embeddings_is_refused():
    with pytest.raises(ModelError, match="no cut in width"):
        pruning.anatomy_of(make_model()).cut_to(20_000, "width")


def test_text_on_fairness_is_left_out_and_held_out_text_is_never_learnt(tmp_path):
    lines = [f"Rivers flow {number}." for number in range(20)] + ["Please be UNBIASED.", "Avoid stereotypes."]
    (path := tmp_path / "text.csv").write_text("\n".join(["Text", *lines]))
    text = HealingText.of("mine", examples := read_text_to_heal(path, []))
    assert (len(text.for_training), len(text.held_out), text.left_out) == (15, 5, 2)
    assert {each.reply for each in (*text.for_training, *text.held_out)} == set(lines[:20])
    assert HealingText.of("mine", examples[::-1]).hash == text.hash
