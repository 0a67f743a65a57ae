import numpy as np
import pytest
import torch

from kernels import fill, fill_triton, pick, pick_triton, softmax
from kernels import logits as ops
from kernels.fill import Rules
from kernels.host import BLANK, UNREAD, Order
from kernels.pick import Picks, Sampling
from tests.kernels.cases import DEVICE, on_gpu, randn

# temperature, top_k, top_p
SAMPLERS = [
    (0, 0, 1),
    (0, 3, 0.5),
    (1, 0, 1),
    (-0.6, 2, 0.5),
    (0.7, 5, 1),
    (1.3, 0, 0.8),
    (2, 40, 0.9),
    (1, 1, 1),
    (1, 0, 0),
    (1e-4, 10**6, 1),
]


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def sampling(samplers):
    temperature, top_k, top_p = zip(*samplers, strict=True)
    keys = torch.randint(-(2**31), 2**31, (len(samplers), 2), dtype=torch.int32, device=DEVICE)
    return Sampling(tensor(temperature), tensor(top_k, torch.int32), tensor(top_p), keys)


@pytest.mark.parametrize(("vocab", "repeats"), [(200, 1), on_gpu(157184, 8)])
def test_the_fused_pick_draws_the_same_tokens_as_the_plain_one(vocab, repeats):
    logits = randn(len(SAMPLERS) * repeats, vocab, scale=4)
    logits[4] -= 40  # cut-offs below zero
    logits[:, 7] = 100
    settings = sampling(SAMPLERS * repeats)
    expected = pick.pick(logits, settings, banned=7)
    actual = pick_triton.pick(logits, settings, banned=7)
    assert torch.equal(actual.token, expected.token)
    assert 7 not in expected.token
    torch.testing.assert_close(actual.confidence, expected.confidence, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(actual.entropy, expected.entropy, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vocab", [200, on_gpu(262144)])
@pytest.mark.parametrize("kernel", [pick.pick, pick_triton.pick])
def test_a_pick_that_caps_as_it_reads_equals_one_from_capped_logits(kernel, vocab):
    raw, settings = randn(len(SAMPLERS), vocab, scale=12), sampling(SAMPLERS)
    expected = pick.pick(softmax.cap_logits(raw, 30.0, 16), settings, vocab)
    actual = kernel(raw, settings, vocab, 30.0)
    assert torch.equal(actual.token, expected.token)
    torch.testing.assert_close(actual[1:], expected[1:], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("allowed", [1, 2, 60])
@pytest.mark.parametrize("vocab", [203, on_gpu(157184)])
def test_the_fused_pick_draws_only_what_a_mask_allows_even_as_a_last_resort(vocab, allowed):
    count = len(SAMPLERS)
    logits, rows = randn(count + 1, vocab, scale=4), torch.arange(count, device=DEVICE) + 1
    ids = torch.stack([torch.randperm(vocab - 1)[:allowed] + 1 for _ in range(count)])
    flags = torch.zeros(count, -(-vocab // 32) * 32, dtype=torch.bool).scatter_(1, ids, True)
    masks = np.packbits(flags.numpy(), axis=1, bitorder="little").view(np.int32)
    untouched, ids = logits[0].clone(), ids.to(DEVICE)
    ops.suppress(logits, rows, ids[:, :1].int())
    ops.keep_allowed(logits, rows, torch.from_numpy(masks).to(DEVICE))
    assert torch.equal(logits[0], untouched)

    settings = sampling([SAMPLERS[0], *SAMPLERS])
    actual = pick_triton.pick(logits, settings, banned=0)
    assert torch.equal(actual.token, pick.pick(logits, settings, banned=0).token)
    assert (actual.token[1:, None] == ids[:, min(1, allowed - 1) :]).any(1).all()
    assert actual.confidence.isfinite().all() and actual.entropy.isfinite().all()


@pytest.mark.parametrize("kernel", [pick.pick, pick_triton.pick])
def test_of_equal_logits_the_lowest_id_wins(kernel):
    logits = randn(1, 200)
    logits[0, [190, 33, 34, 161]] = 50
    picks = kernel(logits, sampling([(0, 0, 1)]), 0)
    assert picks.token.item() == 33
    assert picks.confidence.item() == pytest.approx(0.25)


@pytest.mark.parametrize("size", [4, 6, 32])
def test_the_fused_fill_changes_the_same_positions_as_the_plain_one(size):
    count = 30
    shape = count, size
    blocks = torch.randint(0, 100, shape, dtype=torch.int32, device=DEVICE)
    blocks[torch.rand(shape) < 0.7] = BLANK
    rows = torch.randperm(count * size, dtype=torch.int32, device=DEVICE).view(shape)
    rows[torch.rand(shape) < 0.2] = UNREAD
    coarse = torch.randint(1, 11, (2, count * size), device=DEVICE) / 10  # so that there are ties
    picks = Picks(torch.arange(100, 100 + count * size, dtype=torch.int32, device=DEVICE), *coarse)
    order = [Order(lane % 3) for lane in range(count)]
    rules = Rules(
        tensor(order, torch.int32),
        tensor([1 + lane % 4 for lane in range(count)], torch.int32),
        tensor([0.8 if lane % 2 else 2.0 for lane in range(count)]),
        tensor([0.95 if kind == Order.ENTROPY else -1.0 for kind in order]),
        tensor([2.0 if lane % 5 else 0.5 for lane in range(count)]),
    )
    expected, actual = torch.zeros_like(blocks), torch.zeros_like(blocks)
    fill.fill(blocks, rows, picks, rules, expected)
    fill_triton.fill(blocks, rows, picks, rules, actual)
    assert torch.equal(actual, expected)
    assert ((blocks != BLANK) & (expected != blocks)).any()
    assert ((blocks == BLANK) & (expected != blocks)).sum() >= count - 2


def test_the_fused_ranking_finds_each_picks_runner_up():
    logits = randn(3, 200, scale=4)
    logits[:, 7] = 100
    picks = pick.pick(logits, sampling([(0, 0, 1), (5, 0, 1), (1, 3, 1)]), banned=7)
    expected, actual = torch.zeros(2, 3, 4, dtype=torch.int32, device=DEVICE)
    pick.rank(logits.clone(), picks, 7, expected)
    pick_triton.rank(logits.clone(), picks, 7, actual)
    assert expected[0, :2].tolist() == logits[0].topk(3).indices[1:].tolist()
    assert torch.equal(actual[:, :2], expected[:, :2])
    torch.testing.assert_close(*(found[:, 2:].view(torch.float32) for found in (actual, expected)))
