import pytest
from transformers import AutoConfig, AutoModelForMaskedLM

from selfcorrect.common.errors import ModelError
from selfcorrect.models.weights.architectures import text_config
from tests.models.measuring import assert_runs_as, found, saved, small


def test_a_masked_language_model_is_refused_and_its_causal_sibling_runs(tmp_path):
    masked = AutoModelForMaskedLM.from_config(small(architecture="roberta").config)
    assert "not a causal language model" in found(saved(tmp_path / "masked", masked)).problem
    causal = small(architecture="roberta", is_decoder=True)
    assert_runs_as(saved(tmp_path / "causal", causal), causal)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((each, {}) for each in ("bert", "electra", "xlm", "xlnet", "bert-generation", "cpmant", "bart", "whisper")),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4", {"text_config": {"use_bidirectional_attention": "all"}}),
        ("llama", {"is_causal": False}),
        ("llama", {"architectures": ["LlamaBidirectionalModel"]}),
        ("mpt", {"attn_config": {"prefix_lm": True}}),
    ],
)
def test_a_model_whose_tokens_see_later_ones_is_refused_by_its_configuration(architecture, settings):
    with pytest.raises(ModelError, match="not a causal language model"):
        text_config(AutoConfig.for_model(architecture, **settings))


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt_neox", {"is_decoder": False}),
        ("xlm", {"causal": True}),
        ("bart", {"is_decoder": True, "is_encoder_decoder": False}),
        ("mpt", {}),
    ],
)
def test_a_causal_model_is_not_taken_for_an_encoder(architecture, settings):
    assert text_config(AutoConfig.for_model(architecture, **settings)).model_type == architecture
