"""The CUDA attention against plain torch. Nothing can run it without a Hopper GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kernels.attention import ReferenceAttention
from kernels.hopper.attention import attend
from kernels.linear import FP8
from tests.kernels.cases import DTYPE, TOLERANCE, error, needs_hopper
from tests.kernels.test_attention import DENOISING, FULL_SIZE, LONG_PROMPT, case, token_case

pytestmark = needs_hopper

LONG_CONTEXTS = [(900, 1), (3, 2), (200, 2)]  # few enough for their keys to be cut into parts
# The block, the page, the heads, the KV heads, and a head's size.
LLADA2, SDAR, STARTER = (32, 32, 16, 4, 128), (4, 64, 32, 8, 128), (8, 32, 9, 3, 64)


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize("shape", [LLADA2, SDAR, STARTER])
@pytest.mark.parametrize("runs", [DENOISING, FULL_SIZE, LONG_PROMPT, LONG_CONTEXTS])
def test_it_agrees_with_plain_attention_in_every_layer_of_a_pass(runs, shape, kv_dtype):
    q, kv, layout, _, expected = case(runs, *shape, padding=3, kv_dtype=kv_dtype)
    listed = {}
    first, *later = (attend(q, kv, layout, listed, False)[: len(expected)] for _ in range(3))
    assert error(first, expected) < TOLERANCE
    assert all(torch.equal(seen, first) for seen in later)


@pytest.mark.parametrize("kv_dtype", [DTYPE, FP8])
@pytest.mark.parametrize("window", [0, 700])
@pytest.mark.parametrize("shape", [(16, 8, 256), (32, 8, 128)])
def test_a_token_sees_from_its_window_to_the_end_of_its_block(shape, window, kv_dtype):
    q, kv, layout, _, expected = token_case(150, 32, shape, window, kv_dtype)
    actual = attend(q, kv, layout, {}, False, window, 1.0)
    assert error(actual[: len(expected)], expected) < TOLERANCE


@pytest.mark.parametrize("block", [5, 150, 600])
def test_each_half_of_a_head_of_512_is_summed_by_its_own_warps(block):
    q, kv, layout, _, expected = token_case(block, 32, (16, 2, 512), 0, DTYPE)
    actual = attend(q, kv, layout, {}, False, 0, 1.0)
    assert error(actual[: len(expected)], expected) < TOLERANCE


@pytest.mark.parametrize("group", [2, 6, 7, 16])
def test_it_takes_the_other_groups_of_heads_that_published_models_have(group):
    q, kv, layout, _, expected = case(FULL_SIZE, 32, 32, 4 * group, 4, 128, padding=3)
    assert error(attend(q, kv, layout, {}, False)[: len(expected)], expected) < TOLERANCE


def test_a_draft_skips_the_blocks_that_it_stands_in_for():
    q, kv, layout, host, plain = case([(30, 5), (500, 3)], *SDAR)
    branches = np.array([[0, 30, 30, 30, 30, 0, 500, 500], [0, 31, 32, 32, 34, 0, 501, 502]])
    trunks, forks = torch.tensor(branches, dtype=torch.int32, device=q.device)
    layout = replace(layout, trunks=trunks, forks=forks)
    expected = ReferenceAttention(SDAR[1]).plan(layout, host)(q.float(), kv)
    assert error(plain, expected) > 2 * TOLERANCE
    assert error(attend(q, kv, layout, {}, False), expected) < TOLERANCE
