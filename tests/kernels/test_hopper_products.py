"""The CUDA products against plain torch. Nothing can run them without a Hopper GPU."""

from dataclasses import replace

import pytest
import torch

from kernels import experts, invariant_triton, linear, linear_triton, norm_triton
from kernels.hopper import experts as hopper_experts
from kernels.hopper.linear import Products
from kernels.hopper.product import DENSE_SHAPES, Activation, Tiling, product
from tests.kernels.cases import TOLERANCE, error, in_groups, make_layout, needs_hopper, randn
from tests.kernels.test_experts import LLADA2_MINI, SDAR_30B, make_mixture, widened

pytestmark = needs_hopper

FP8_TOLERANCE = 0.025  # a value near a rounding boundary lands a whole FP8 step away
GEMMA = (128, 8, 0, 1, 1, 2816, 704)  # neither a whole number of strips nor, in FP8, of steps


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("activation", ["NONE", "SILU", "GELU"])
def test_every_shape_of_tile_gives_the_plain_product_at_every_width(activation, fp8):
    x, weight = randn(333, 1008), randn(2 * 1552, 1008, scale=1 / 32)
    weight = linear.quantize(weight) if fp8 else weight
    plain = weight if fp8 else weight.float()
    if gated := activation != "NONE":
        expected = linear.gated_linear(x.float(), plain, gelu=activation == "GELU")
    else:
        expected = linear.linear(x.float(), plain)
    for shape in DENSE_SHAPES:
        for width in range(shape.step, shape.widest + 1, shape.step):
            tiling = Tiling(shape, width, splits=1 if gated or width % 16 else 2)
            parts = product(x, weight, Activation[activation], tiling)
            actual = parts.view(len(x), tiling.splits, -1).float().sum(1)
            assert error(actual, expected) < TOLERANCE, tiling


@pytest.mark.parametrize("tokens", [1, 88, 328, 2500])
@pytest.mark.parametrize(("rows", "depth"), [(4096, 4096), (64, 48), (48, 24)])
def test_dense_products_agree_with_torch_whichever_kernel_takes_them(tokens, rows, depth):
    products = Products(invariant=False)
    x, weight, bias = randn(tokens, depth), randn(rows, depth, scale=depth**-0.5), randn(rows)
    expected = x.float() @ weight.float().T
    assert error(products.linear(x, weight), expected) < TOLERANCE
    assert error(products.linear(x, weight, bias), expected + bias) < TOLERANCE
    parts = products.partial_linear(x, weight).float().view(tokens, -1, rows)
    assert error(parts.sum(1), expected) < TOLERANCE
    gated = linear.gated_linear(x.float(), weight.float())
    assert error(products.gated_linear(x, weight), gated) < TOLERANCE


@pytest.mark.parametrize("products", [Products(False), linear_triton, invariant_triton])
@pytest.mark.parametrize("quantize", [linear.quantize, in_groups])
@pytest.mark.parametrize("tokens", [5, 300])
def test_a_product_reads_the_fp8_that_the_norm_made(tokens, quantize, products):
    weight = quantize(randn(512, 1024))
    x, residual, gain = randn(tokens, 1024), randn(tokens, 1024), randn(1024)
    normed = norm_triton.add_norm(x, residual.clone(), gain, 1e-6)
    actual = products.linear(norm_triton.add_norm(x, residual, gain, 1e-6, weight), weight)
    assert error(actual, linear.linear(normed.float(), weight)) < 2 * FP8_TOLERANCE


@pytest.mark.parametrize("name", ["linear", "partial_linear", "gated_linear"])
def test_an_invariant_product_gives_a_token_the_same_bits_among_any_others(name):
    x, weight = randn(2500, 4096), randn(4096, 4096, scale=1 / 64)
    multiply = getattr(Products(invariant=True), name)
    whole = multiply(x, weight)
    for tokens in (4, 32, 100, 328, 600):
        assert torch.equal(multiply(x[-tokens:], weight), whole[-tokens:])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", [LLADA2_MINI, SDAR_30B, GEMMA])
def test_experts_agree_with_a_loop_over_them_and_padding_reaches_none(shape, fp8):
    mixture = replace(make_mixture(*shape), gelu=shape == GEMMA)
    if fp8:
        gate_up, down = map(linear.quantize, (mixture.gate_up, mixture.down))
        mixture = replace(mixture, gate_up=gate_up, down=down)
    gate_up, down = hopper_experts.pack_experts(mixture.gate_up, mixture.down)
    packed, x = replace(mixture, gate_up=gate_up, down=down), randn(4200, shape[5])
    expected = experts.experts(x.float(), widened(mixture), None)
    for tokens in (4, 256, 560, 4200):
        layout, _, _ = make_layout([(0, tokens // 4)], 4, 4, padding=2)
        padded = torch.cat([x[:tokens], torch.full_like(x[:8], torch.nan)])
        actual = hopper_experts.experts(padded, packed, layout)[:tokens].float().sum(1)
        # Among so many tokens, a few have two experts that tie to the last bit.
        distances = (actual - expected[:tokens]).norm(dim=1) / expected[:tokens].norm(dim=1)
        wrong = ~(distances < 2 * (FP8_TOLERANCE if fp8 else TOLERANCE))
        assert wrong.sum() <= tokens // 1000
