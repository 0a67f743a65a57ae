import pytest
import torch

from kernels import (
    linear,
    linear_triton,
    norm,
    norm_triton,
    pick,
    quantize_triton,
    rope,
    rope_triton,
    softmax,
    softmax_triton,
)
from kernels.linear import FP8
from kernels.rope import Values
from tests.kernels.cases import (
    DEVICE,
    DTYPE,
    TOLERANCE,
    error,
    make_kv,
    make_layout,
    on_gpu,
    randn,
)

FP8_STEP = 0.07  # three bits of mantissa; Triton's interpreter rounds them its own way


@pytest.mark.parametrize("shape", [(5, 48), (3, 3, 576), on_gpu((700, 9, 2048))])
def test_the_fused_norm_adds_to_the_residual_and_normalises_it(shape):
    x, residual, weight = randn(*shape), randn(shape[0], shape[-1]), randn(shape[-1])
    expected_residual = residual.float().clone()
    expected = norm.add_norm(x.float(), expected_residual, weight.float(), 1e-6)
    assert error(norm_triton.add_norm(x, residual, weight, 1e-6), expected) < TOLERANCE
    assert error(residual, expected_residual) < TOLERANCE


def test_the_fused_norm_quantises_its_result_for_an_fp8_reader():
    router, weight = randn(4, 96), linear.quantize(randn(32, 96))
    rows = norm_triton.add_norm(randn(3, 96), randn(3, 96), randn(96), 1e-6, router, weight)
    assert error(rows.fp8.multiplied_out(), rows.exact) < 2 * FP8_STEP
    assert quantize_triton.quantize(rows) is rows.fp8


def test_the_fused_norm_writes_only_fp8_if_nothing_else_will_be_read():
    x, residual, gain = (randn(*shape).bfloat16() for shape in ((3, 64), (3, 64), (64,)))
    expected = norm.add_norm(x.float(), residual.float(), gain.float(), 1e-6)
    for weight, columns in ((randn(32, 64), 0), (randn(24, 64), 64)):
        rows = norm_triton.add_norm(x, residual.clone(), gain, 1e-6, linear.quantize(weight))
        assert rows.exact.shape == (3, columns)
        assert error(rows.fp8.multiplied_out(), expected) < 2 * FP8_STEP


@pytest.mark.parametrize(("shapes", "norms"), [([(3, 2, 40)], 3), ([(3, 40), (3, 4, 40)], 1)])
def test_the_fused_sandwich_normalises_each_branch_and_then_the_residual(shapes, norms):
    branches, residual = [randn(*shape) for shape in shapes], randn(3, 40)
    gains, weights, scales = randn(3, 40), randn(norms, 40), randn(3) if norms == 1 else None
    wide = [x.float() for x in branches], gains.float(), residual.float().clone(), weights.float()
    expected = norm.sandwich_norm(*wide, 1e-6, scales)
    actual = norm_triton.sandwich_norm(branches, gains, residual, weights, 1e-6, scales)
    assert error(actual, expected) < TOLERANCE
    assert error(residual, wide[2]) < TOLERANCE


@pytest.mark.parametrize("cap", [None, 30.0])
def test_fused_logits_are_capped_and_turned_into_probabilities(cap):
    raw, temperatures = randn(2, 20000, scale=9), torch.tensor([0.5, 1.3], device=DEVICE)
    logits, expected = softmax_triton.cap_logits(raw, cap, 16), softmax.cap_logits(raw, cap, 16)
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=2e-5)
    wanted = (expected[:, :20000] / temperatures[:, None]).softmax(-1)
    likeliest = pick.pick(raw, pick.Sampling(*[-temperatures] * 4), 20000, cap)
    for kernels in (softmax, softmax_triton):
        for given in ((raw, cap), (logits, None)):
            kernels.probabilities(*given, temperatures, likeliest, out := torch.empty_like(raw))
            assert error(out, wanted) < TOLERANCE


@pytest.mark.parametrize(
    ("tokens", "outputs", "depth"),
    [(3, 80, 192), (20, 48, 512), (200, 2500, 32), (4, 32, 24), (70, 16, 4096)]
    + [on_gpu(tokens, 2048, 12288) for tokens in (4, 32, 64, 384)],
)
def test_dense_products_agree_with_torch(tokens, outputs, depth):
    x, weight = randn(tokens, depth), randn(2 * outputs, depth, scale=depth**-0.5)
    expected = x.float() @ weight.float().T
    assert error(linear_triton.linear(x, weight), expected) < TOLERANCE
    parts = linear_triton.partial_linear(x, weight).float().view(tokens, -1, 2 * outputs)
    assert error(parts.sum(1), expected) < TOLERANCE
    gelu = tokens % 20 == 0
    gated = linear.gated_linear(x.float(), weight.float(), gelu)
    assert error(linear_triton.gated_linear(x, weight, gelu), gated) < TOLERANCE


def test_a_packed_matrix_gives_the_same_products_on_a_cpu():
    x, weight, bias = torch.randn(5, 600), torch.randn(500, 600), torch.randn(500)
    assert error(linear.linear(x, linear.pack(weight), bias), x @ weight.T + bias) < 1e-5


def test_quantising_keeps_every_row_to_fp8_precision_whatever_its_scale():
    x = randn(4, 200) * torch.tensor([0, 1e-3, 1, 1e3], device=DEVICE, dtype=DTYPE)[:, None]
    for quantize in (linear.quantize, quantize_triton.quantize):
        rows = quantize(x)
        restored = rows.values.float() * rows.scales[:, None]
        assert not restored[0].any()
        assert all(error(restored[row], x[row]) < 2 * FP8_STEP for row in (1, 2, 3))


@pytest.mark.parametrize("tokens", [3, 100])
def test_an_fp8_product_is_close_to_the_full_one(tokens):
    x, weight = randn(tokens, 256), randn(96, 256)
    quantized = linear.quantize(weight)
    plain = linear.linear(x.float(), quantized)
    assert 1e-3 < error(plain, x.float() @ weight.float().T) < FP8_STEP
    near = 2e-2 if x.is_cuda else 2 * FP8_STEP
    assert error(linear_triton.linear(x, quantized), plain) < near
    gated = linear.gated_linear(x.float(), quantized)
    assert error(linear_triton.gated_linear(x, quantized), gated) < near


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "normed"),
    [(9, 3, 64, 64, False), (4, 2, 24, 12, True), (16, 4, 128, 64, True)],
)
def test_the_fused_rotation_stores_k_and_v_on_their_pages_and_nowhere_else(
    heads, kv_heads, dim, rotary, normed, kv_dtype
):
    runs = [(0, 3), (7, 1)]
    layout, _, slots = make_layout(runs, 4, 8)
    padded, _, _ = make_layout(runs, 4, 8, padding=1)
    qkv = randn(20, (heads + 2 * kv_heads) * dim)
    norms = (randn(dim), randn(dim)) if normed else None
    rotation = rope.make_rotation(rotary, 1000.0, 64, DEVICE)
    kv = make_kv(slots, kv_heads, 8, dim, kv_dtype)
    before = kv.float().clone()
    expected_kv = kv.clone() if kv_dtype == FP8 else before.clone()
    wide_norms = norms and tuple(weight.float() for weight in norms)

    expected = rope.rope_store(qkv[:16].float(), wide_norms, 1e-6, rotation, layout, expected_kv)
    q = rope_triton.rope_store(qkv, norms, 1e-6, rotation, padded, kv)

    assert error(q[:16], expected) < TOLERANCE
    assert error(kv.float(), expected_kv.float()) < (2 * FP8_STEP if kv_dtype == FP8 else TOLERANCE)
    untouched = (expected_kv.float() == before).all(-1)
    assert (~untouched).sum() == 16 * 2 * kv_heads
    assert torch.equal(kv.float()[untouched], before[untouched])


@pytest.mark.parametrize(("values", "heads"), [(Values.NORMED, 8), (Values.NORMED_KEYS, 6)])
def test_the_fused_rotation_normalises_values_and_scales_queries(values, heads):
    layout, _, slots = make_layout([(2, 3)], 1, 8)
    qkv, gains, norms = randn(3, heads * 16), randn(3), (randn(16), randn(16))
    given = 1e-6, rope.make_rotation(16, 1000.0, 8, DEVICE), layout
    kv = make_kv(slots, 2, 8, 16)
    expected_kv, wide_norms = kv.float().clone(), [weight.float() for weight in norms]
    expected = rope.rope_store(qkv.float(), wide_norms, *given, expected_kv, values, gains)
    assert (
        error(rope_triton.rope_store(qkv, norms, *given, kv, values, gains), expected) < TOLERANCE
    )
    assert error(kv, expected_kv) < TOLERANCE
