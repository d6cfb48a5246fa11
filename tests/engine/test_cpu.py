"""Each of the CPU's shortcuts beside the plain operation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.engine.builtin import attention, cpu
from selfcorrect.engine.builtin.attention import Layer, Reach
from tests.support.tiny import make_model

CPU = torch.device("cpu")


def needs(dtype):
    if not cpu.has_fast_products(CPU, dtype):
        pytest.skip(f"this processor has no fast {dtype}")


@given(st.tuples(*[st.integers(1, 5)] * 5))
def test_weighted_rows_are_matrix_products(shape):
    *stack, rows, inner, columns = shape
    generator = torch.Generator().manual_seed(0)
    first, second = (torch.randn(*stack, *each, generator=generator) for each in ((rows, inner), (inner, columns)))
    numbers = torch.arange(second.numel() // columns).view(*stack, 1, inner).expand(first.shape)
    torch.testing.assert_close(cpu.weighted_rows(second, numbers, first), first @ second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_a_fused_feed_forward_part_is_the_models_own(dtype):
    needs(dtype)
    layer, inputs = make_model().model.layers[0].mlp.to(dtype), torch.randn(1, 7, 48, dtype=dtype)
    expected = layer(inputs)
    cpu.use_fast_products(layer, pack=True)
    layer.act_fn = None
    torch.testing.assert_close(layer(inputs), expected, atol=torch.finfo(dtype).eps * 16, rtol=0)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_fast_products_are_the_layers_own(dtype, pack):
    needs(dtype)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(9, 33), torch.nn.Linear(33, 5, bias=False)).to(dtype)
    inputs = torch.randn(2, 9, 7, dtype=dtype).mT
    expected = layers(inputs)
    cpu.use_fast_products(layers, pack=pack)
    torch.testing.assert_close(layers(inputs), expected, atol=torch.finfo(dtype).eps * 4, rtol=0)


def test_bfloat16_attention_keeps_large_scores_apart_and_leaves_float32_exact(monkeypatch):
    monkeypatch.setattr(attention, "_CACHED_VALUES", 40_000)  # Three blocks, and then one.
    needs(torch.bfloat16)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 4, 2, 64, 32).bfloat16()
    query[..., 0] = key[..., 0] = 32  # Scores near 1,024, where bfloat16 has steps of 8.
    mask, before = torch.zeros(4, 1, 64, 64), torch.backends.mkldnn.matmul.fp32_precision
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=0.2)
    with cpu.bfloat16_factors():
        result = attention.attend(Layer(0, 0.2, Reach(None, None), None, None), query, key, value, mask.bfloat16())
    torch.testing.assert_close(result.float(), expected, atol=0.02, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
