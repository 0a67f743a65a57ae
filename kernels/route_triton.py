"""Routing: the router's product, then each token's choice and each expert's queue.

Tokens join an expert's queue by an atomic counter, so nothing is sorted. The order within a queue
varies from run to run, but no token's result depends on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.experts import Mixture
from kernels.launch import begin, ceil_div, chained, fetch, power_of_two
from kernels.layout import Layout

CUBLAS_TOKENS = 4096  # from here on, its larger tiles save more than chaining does
TAKEN = tl.constexpr(-(2**31))  # a key below any other


class Queues(NamedTuple):
    """The tokens that are routed to each expert.

    An entry is `token * parts + rank`. A token's parts are its top k experts, then the shared ones.
    """

    lengths: Tensor  # [experts]
    entries: Tensor  # [experts, tokens]
    weights: Tensor  # [tokens, parts], float32
    counter: Tensor  # [1], at 0: a kernel may share out its tiles by it


@triton.jit(do_not_specialize=["tokens"])
def _score(
    x: tl.tensor,
    router: tl.tensor,
    logits: tl.tensor,
    zeros: tl.tensor,
    tokens: tl.tensor,
    ROUTED: tl.constexpr,
    COUNTERS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    SHARE: tl.constexpr = HIDDEN * BLOCK_N // SPLITS // 128  # of the router, for each thread
    EVEN: tl.constexpr = SHARE > 0 and SHARE % 8 == 0 and ROUTED % BLOCK_N == 0
    if CHAINED and EVEN and tl.program_id(1) == 0:
        piece = (tl.program_id(0) * SPLITS + tl.program_id(2)) * 128 + tl.arange(0, 128)
        fetch(router + piece * SHARE, SHARE * router.dtype.element_ty.primitive_bitwidth // 8)
    begin(CHAINED)
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        every = tl.arange(0, BLOCK_C)
        tl.store(zeros + every, 0, every < COUNTERS)
    expert = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    split = tl.program_id(2)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range((HIDDEN + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K)):
        k = (step * SPLITS + split) * BLOCK_K + tl.arange(0, BLOCK_K)
        rows = tl.load(x + token * HIDDEN + k[None, :], (token < tokens) & (k < HIDDEN)[None, :], 0)
        inside = (expert < ROUTED) & (k < HIDDEN)[:, None]
        columns = tl.load(router + expert * HIDDEN + k[:, None], inside, 0)
        total = tl.dot(rows, columns, total, input_precision="ieee")
    inside = (token < tokens) & (expert < ROUTED)
    tl.store(logits + (token * SPLITS + split) * ROUTED + expert, total, inside)


@triton.jit
def _merit(
    logits: tl.tensor,
    bias: tl.tensor,
    merits: tl.tensor,
    SPLITS: tl.constexpr,
    ROUTED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Writes each expert's best biased score in a block."""
    block, offset = tl.program_id(0), tl.arange(0, BLOCK_T)[:, None]
    expert = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    own = tl.load(bias + expert, expert < ROUTED)
    begin(CHAINED)
    inside = (offset < TOKENS) & (expert < ROUTED)[None, :]
    rows = logits + (block * TOKENS + offset) * SPLITS * ROUTED + expert[None, :]
    logit = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    for split in tl.static_range(SPLITS):
        logit += tl.load(rows + split * ROUTED, inside, 0.0)
    merit = tl.max(tl.where(inside, tl.sigmoid(logit), 0.0), 0) + own
    tl.store(merits + block * ROUTED + expert, merit, expert < ROUTED)


@triton.jit
def _keys(values: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Returns integers in the order of the floats, which a warp compares in one instruction."""
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), TAKEN + 1), TAKEN)
    return tl.reshape(keys, [values.numel])


@triton.jit
def _among_best(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the COUNT largest keys, of which it finds the least bit by bit. Ties go to the left."""
    least = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= COUNT, 0, TAKEN).to(tl.int32)
    for bit in range(31):
        higher = least + (1 << (30 - bit))
        least = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= COUNT, higher, least)
    room = COUNT - tl.sum((keys > least).to(tl.int32))
    return (keys > least) | ((keys == least) & (tl.cumsum((keys == least).to(tl.int32), 0) <= room))


@triton.jit(do_not_specialize=["tokens"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    merits: tl.tensor,
    lanes: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_P: tl.constexpr,
    CHAINED: tl.constexpr,
    POOL_TOKENS: tl.constexpr,  # each run of so many has a row of `merits`
    POOL_EXPERTS: tl.constexpr,
) -> None:
    ROUTED: tl.constexpr = GROUPS * WIDTH
    NEVER: tl.constexpr = -float("inf")
    token = tl.program_id(0)
    live = tl.load(lanes + token // BLOCK_SIZE) >= 0
    is_last = tl.load(lanes + (token + 1) // BLOCK_SIZE, token + 1 < tokens, -1) < 0
    begin(CHAINED)
    group, member = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_W)[None, :]
    expert = group[:, None] * WIDTH + member
    real = (group < GROUPS)[:, None] & (member < WIDTH)
    logit = tl.zeros([BLOCK_G, BLOCK_W], tl.float32)
    for split in tl.static_range(SPLITS):
        logit += tl.load(logits + (token * SPLITS + split) * ROUTED + expert, real, 0.0)

    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.where(real, tl.exp(logit - tl.max(tl.where(real, logit, NEVER))), 0.0)
        score /= tl.sum(score)
    choice = score
    if bias is not None:
        choice += tl.load(bias + expert, real, 0.0)
    choice = tl.where(real, choice, NEVER)
    if TOP_GROUPS < GROUPS:
        best, where = tl.max(choice, 1, return_indices=True)
        merit = best + tl.max(tl.where(member == where[:, None], NEVER, choice), 1)
        tied = (merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None])
        beaten_by = tl.sum(((merit[None, :] > merit[:, None]) | tied).to(tl.int32), 1)
        choice = tl.where((beaten_by < TOP_GROUPS)[:, None], choice, NEVER)

    key = _keys(choice, real)
    if merits is not None:
        in_block = tl.load(merits + token // POOL_TOKENS * ROUTED + expert, real)
        key = tl.where(
            _among_best(_keys(in_block, real), POOL_EXPERTS), key, tl.minimum(key, TAKEN + 1)
        )
    index = tl.reshape(tl.where(real, expert, ROUTED), [BLOCK_G * BLOCK_W])
    score_bits = tl.reshape(score.to(tl.int32, bitcast=True), [BLOCK_G * BLOCK_W])
    part = tl.arange(0, BLOCK_P)
    chosen, weight = ROUTED + part - TOP_K, tl.zeros([BLOCK_P], tl.float32)
    for rank in tl.static_range(TOP_K):
        winner = tl.min(tl.where(key == tl.max(key), index, ROUTED))
        own = tl.sum(tl.where(index == winner, score_bits, 0)).to(tl.float32, bitcast=True)
        chosen, weight = tl.where(part == rank, winner, chosen), tl.where(part == rank, own, weight)
        key = tl.where(index == winner, TAKEN, key)
    if NORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    used = (part < PARTS) & live
    tl.store(weights + token * PARTS + part, tl.where(part < TOP_K, weight * scale, 1.0), used)
    # A shared expert's queue needs no counter, since any padding follows the last live token.
    routed = part < TOP_K
    place = tl.where(
        routed, tl.atomic_add(lengths + chosen, 1, used & routed, sem="relaxed"), token
    )
    tl.store(lengths + chosen, token + 1, used & ~routed & is_last)
    tl.store(entries + chosen * tokens + place, token * PARTS + part, used & (place < tokens))


def route(x: Tensor, mixture: Mixture, layout: Layout, invariant: bool = False) -> Queues:
    """Assigns tokens to experts' queues. Padding joins none, so it reads no expert's weights."""
    tokens, routed = len(x), len(mixture.router)
    experts, parts = routed + mixture.shared, mixture.top_k + mixture.shared
    logits, zeros = _logits(x, mixture.router, experts + 1, invariant)
    entries = x.new_empty(experts, tokens, dtype=torch.int32)
    weights = x.new_empty(tokens, parts, dtype=torch.float32)
    queues = Queues(zeros[:experts], entries, weights, zeros[experts:])
    _choose[(tokens,)](
        logits,
        mixture.bias,
        _merits(logits, mixture) if mixture.pool else None,
        layout.lanes,
        queues.lengths,
        queues.entries,
        queues.weights,
        tokens,
        mixture.scale,
        SPLITS=logits.shape[1],
        GROUPS=mixture.groups,
        WIDTH=routed // mixture.groups,
        TOP_GROUPS=mixture.top_groups,
        TOP_K=mixture.top_k,
        PARTS=parts,
        SIGMOID=mixture.sigmoid,
        NORMALIZE=mixture.normalize,
        BLOCK_SIZE=layout.block_size,
        BLOCK_G=power_of_two(mixture.groups),
        BLOCK_W=power_of_two(routed // mixture.groups),
        BLOCK_P=power_of_two(parts),
        POOL_TOKENS=mixture.pool[0] if mixture.pool else 0,
        POOL_EXPERTS=mixture.pool[1] if mixture.pool else 0,
        num_warps=1,
        **chained(x.device),
    )
    return queues


def _logits(x: Tensor, router: Tensor, counters: int, invariant: bool) -> tuple[Tensor, Tensor]:
    """Returns float32 [tokens, parts of the sum, routed], and some counters at 0."""
    (tokens, hidden), routed = x.shape, len(router)
    zeros = x.new_empty(counters, dtype=torch.int32)
    if tokens >= CUBLAS_TOKENS and x.is_cuda and x.dtype == torch.bfloat16 and not invariant:
        return torch.mm(x, router.T, out_dtype=torch.float32)[:, None], zeros.zero_()
    # Few tokens give few tiles, so the sum over the hidden size is shared out too.
    side, splits = (32, 8) if tokens <= 256 else (64, 2 if tokens <= 1024 else 1)
    splits = 4 if invariant else splits
    logits = x.new_empty(tokens, splits, routed, dtype=torch.float32)
    _score[(ceil_div(routed, side), ceil_div(tokens, side), splits)](
        x,
        router,
        logits,
        zeros,
        tokens,
        ROUTED=routed,
        COUNTERS=counters,
        HIDDEN=hidden,
        SPLITS=splits,
        BLOCK_M=side,
        BLOCK_N=side,
        BLOCK_K=min(256 // x.element_size(), power_of_two(hidden, 16)),
        BLOCK_C=power_of_two(counters),
        num_stages=3,
        **chained(x.device),
    )
    return logits, zeros


def _merits(logits: Tensor, mixture: Mixture) -> Tensor:
    assert mixture.pool and mixture.sigmoid
    (tokens, splits, routed), size = logits.shape, mixture.pool[0]
    merits = logits.new_empty(tokens // size, routed)
    sizes = splits, routed, size, power_of_two(size), 16
    _merit[(len(merits), ceil_div(routed, 16))](
        logits, mixture.bias, merits, *sizes, **chained(logits.device)
    )
    return merits
