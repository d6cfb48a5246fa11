import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from selfcorrect.cli.sweep_files import find_sweep_file, load_sweep
from selfcorrect.common.timeouts import Timeouts
from selfcorrect.engine.resolve import resolve_or_state


def stated(preset):
    return resolve_or_state(load_sweep(find_sweep_file("grid")).presets[preset].models, Timeouts(0))


def parameters(kind, layers, width, units, heads=32, key_heads=8, tied=False):
    shape = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": units, "head_dim": 128}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": tied}
    config = AutoConfig.for_model(kind, vocab_size=100_278 if kind == "olmo3" else 131_072, **shape)
    with torch.device("meta"):
        return pytest.approx(AutoModelForCausalLM.from_config(config).num_parameters(), rel=0.002)


def test_olmo_3s_stages_are_families_without_steps():
    sizes = parameters("olmo3", 32, 4096, 11_008, key_heads=32), parameters("olmo3", 64, 5120, 27_648, heads=40)
    expected = [(f"Olmo-3-{stage}", size, None) for stage in ("SFT", "DPO", "RL") for size in sizes]
    assert [(model.family, model.size, model.step) for model in stated("olmo3")] == expected


def test_ministral_3s_parent_is_a_family_of_its_own():
    assert [(model.family, model.size, model.step) for model in stated("ministral3")] == [
        ("Ministral-3", parameters("ministral3", 26, 3072, 9216, tied=True), None),
        ("Ministral-3", parameters("ministral3", 34, 4096, 14_336), None),
        ("Ministral-3", parameters("ministral3", 40, 5120, 16_384), None),
        ("Mistral-Small-3.1", parameters("mistral", 40, 5120, 32_768), None),
    ]
