from dataclasses import replace

import numpy as np
import pytest
import torch

from kernels.attention import ReferenceAttention, ReferenceTokenAttention
from kernels.attention_flashinfer import FlashInferAttention
from kernels.attention_triton import READING, Tiling, TritonAttention, attend, choose_tiling
from kernels.linear import FP8
from tests.kernels.cases import DTYPE, TOLERANCE, error, make_kv, make_layout, on_gpu, randn

# Each lane's (first block, blocks): denoising, encoding beside it, and a stretch of prompt.
DENOISING = [(9, 1), (0, 1), (4, 2), (17, 2)]
MIXED = [(5, 1), (2, 11), (3, 2), (0, 3)]
FULL_SIZE = [(40 + lane, 1 + lane % 2) for lane in range(40)]
LONG_PROMPT = [(3, 1), (10, 150)]


def case(runs, block_size, page_size, heads, kv_heads, dim, padding=0, kv_dtype=DTYPE):
    layout, host, slots = make_layout(runs, block_size, page_size)
    padded, _, _ = make_layout(runs, block_size, page_size, padding)
    q = randn(len(padded.lanes) * block_size, heads, dim, scale=2)
    kv = make_kv(slots, kv_heads, page_size, dim, kv_dtype)
    for lane, (first, count) in enumerate(runs):
        page, used = divmod((first + count) * block_size, page_size)
        if used:  # what lies past a lane's end was never written, and must never be read
            kv[host.page_table[lane, page], :, :, used:] = torch.nan
    plain = ReferenceAttention(page_size).plan(layout, host)
    return q, kv, padded, host, plain(q[: len(host.lanes) * block_size].float(), kv)


def test_a_position_sees_its_own_block_and_all_before_it():
    q, kv, _, host, actual = case([(1, 3)], 4, 8, 4, 2, 16)
    k, v = kv[host.page_table[0].tolist()].float().permute(1, 2, 0, 3, 4).flatten(2, 3)
    for token in range(12):
        seen = (token // 4 + 2) * 4
        for head in range(4):
            weights = (k[head // 2, :seen] @ q[token, head].float() / 4).softmax(0)
            assert error(actual[token, head], weights @ v[head // 2, :seen]) < 1e-5


@pytest.mark.parametrize(
    ("runs", "shape", "tiling"),
    [
        (DENOISING, (4, 8, 8, 2, 32), Tiling(32, 32, 4, 4, 2)),
        (MIXED, (4, 4, 8, 2, 32), Tiling(64, 16, 1, 4, 2)),
        (MIXED, (8, 16, 3, 1, 24), Tiling(64, 32, 2, 4, 2)),
        (DENOISING, (6, 18, 8, 1, 16), Tiling(32, 64, 1, 4, 2)),  # a block wider than a tile
        *((DENOISING, (4, 32, 4, 1, 128), tiling) for _, tiling in READING),
    ],
)
def test_every_tiling_agrees_with_plain_attention(runs, shape, tiling):
    q, kv, layout, _, expected = case(runs, *shape, padding=2)
    assert error(attend(q, kv, layout, tiling)[: len(expected)], expected) < TOLERANCE


def test_a_lone_block_of_four_sums_as_it_does_when_padded_to_the_smallest_graph():
    alone, padded = (choose_tiling(blocks, 16, 8, wide=False, cores=132) for blocks in (1, 2))
    assert alone == padded


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(
    ("runs", "shape"),
    [
        (MIXED, (4, 8, 4, 2, 16)),
        on_gpu(DENOISING, (32, 32, 16, 4, 128)),
        on_gpu(FULL_SIZE, (4, 32, 32, 8, 128)),
        on_gpu(LONG_PROMPT, (4, 32, 32, 8, 128)),
    ],
)
def test_the_triton_kernel_agrees_with_plain_attention(runs, shape, kv_dtype):
    q, kv, layout, host, expected = case(runs, *shape, kv_dtype=kv_dtype)
    assert (
        error(
            TritonAttention(wide=runs in (MIXED, LONG_PROMPT)).plan(layout, host)(q, kv), expected
        )
        < TOLERANCE
    )


@pytest.mark.gpu
def test_flashinfer_reads_fp8_kv():
    q, kv, layout, host, expected = case(DENOISING, 32, 32, 16, 4, 128, kv_dtype=FP8)
    attention = FlashInferAttention(q.shape[1], q.dtype, kv)
    assert error(attention.plan(layout, host)(q, kv), expected) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("runs", [DENOISING, FULL_SIZE, LONG_PROMPT])
@pytest.mark.parametrize("shape", [(32, 32, 16, 4, 128), (4, 32, 32, 8, 128)])
def test_flashinfer_agrees_with_plain_attention_planned_or_at_a_fixed_size(runs, shape):
    q, kv, layout, host, expected = case(runs, *shape)
    attention = FlashInferAttention(q.shape[1], q.dtype, kv)
    assert error(attention.plan(layout, host)(q, kv), expected) < TOLERANCE

    q, kv, padded, host, expected = case(runs, *shape, padding=2)
    fixed = attention.replayable(padded)
    fixed.update(type(host)(host.lanes[:0], host.indices[:0], host.page_table))
    torch.cuda.synchronize()
    fixed.update(host)
    assert error(fixed(q, kv)[: len(expected)], expected) < TOLERANCE


def token_case(size, page_size, shape, window, kv_dtype=DTYPE):
    # Each lane's (first position, context tokens, tokens of its block).
    lanes = [(0, 3, size), (9 * size, 0, size), (4 * size, 1, 0), (size, 7 * size, size)]
    runs = [(first, context + block) for first, context, block in lanes]
    q, kv, padded, host, _ = case(runs, 1, page_size, *shape, padding=3, kv_dtype=kv_dtype)
    q = q * shape[2] ** -0.5
    block_starts = np.array([first + context for first, context, _ in lanes], np.int32)[host.lanes]
    starts = np.minimum(host.indices, block_starts)
    ends = np.where(host.indices < block_starts, host.indices + 1, block_starts + size)
    host = replace(host, sights=(starts, ends))
    sights = (torch.from_numpy(np.pad(array, (0, 3))).to(q.device) for array in host.sights)
    layout = replace(padded, **dict(zip(("starts", "ends"), sights, strict=True)))
    q_plain = q[: len(starts)].float()
    expected = ReferenceTokenAttention(page_size).plan(layout, host)(q_plain, kv, window, 1.0)
    return q, kv, layout, host, expected


@pytest.mark.parametrize("window", [0, 7])
def test_a_token_sees_from_its_window_to_the_end_of_its_block(window):
    size = 5
    q, kv, layout, host, expected = token_case(size, 8, (4, 2, 16), window)
    k, v = kv[host.page_table[3].tolist()].float().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, 0]
    seen = slice(8 * size - window + 1 if window else 0, 9 * size)
    assert (
        error(expected[-2, 0], (k[seen] @ q[len(expected) - 2, 0].float()).softmax(0) @ v[seen])
        < 1e-4
    )
    actual = TritonAttention(wide=False).plan(layout, host)(q, kv, window, 1.0)
    assert error(actual[: len(expected)], expected) < TOLERANCE
