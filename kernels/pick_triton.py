"""Picks a candidate token for each row of logits. A greedy row is read once.

Top-k and top-p need no sort: each is a cut-off logit, found two bits at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, chained, power_of_two
from kernels.pick import Picks, Sampling

NEVER = tl.constexpr(-1e30)  # finite, so that it can be subtracted and multiplied by zero
WIDTH = tl.constexpr(8)  # neighbouring logits that one thread folds before any are compared


@triton.jit
def capped(logits: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns them in float32, softly capped unless CAP is 0."""
    x = logits.to(tl.float32)
    if CAP > 0:
        x = 2 * CAP * tl.sigmoid(x * (2 / CAP)) - CAP
    return x


@triton.jit
def _read(
    row: tl.tensor,
    start: tl.tensor,
    banned: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    ids = start + tl.arange(0, GROUPS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = capped(tl.load(row + ids, ids < VOCAB, 0.0), CAP)
    return ids, tl.where((ids < VOCAB) & (ids != banned), tl.maximum(x, NEVER), NEVER)


@triton.jit
def _survey(
    row: tl.tensor,
    banned: tl.tensor,
    sharpness: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the best id, its logit, and the sums of e^z and z e^z.

    z is (logit - best logit) * sharpness.
    """
    peak = tl.full([GROUPS], NEVER, tl.float32)
    best = tl.zeros([GROUPS], tl.int32)
    mass = tl.zeros([GROUPS], tl.float32)
    moment = tl.zeros([GROUPS], tl.float32)
    for start in tl.range(0, VOCAB, GROUPS * WIDTH, num_stages=3):
        ids, x = _read(row, start, banned, CAP, VOCAB, GROUPS)
        top = tl.max(x, 1)
        best = tl.where(top > peak, tl.min(tl.where(x == top[:, None], ids, VOCAB), 1), best)
        top = tl.maximum(top, peak)
        z, shift = (x - top[:, None]) * sharpness, (peak - top) * sharpness
        weight, decay = tl.exp(z), tl.exp(shift)
        moment = decay * moment + decay * shift * mass + tl.sum(weight * z, 1)
        mass = decay * mass + tl.sum(weight, 1)
        peak = top
    highest = tl.max(peak)
    shift = (peak - highest) * sharpness
    decay = tl.exp(shift)
    token = tl.min(tl.where(peak == highest, best, VOCAB))
    return token, highest, tl.sum(decay * mass), tl.sum(decay * moment + decay * shift * mass)


@triton.jit
def _as_float(rank: tl.tensor) -> tl.tensor:
    """Returns the float32 of this rank among all float32 values, counting from 0 to 2^32."""
    bits = tl.where(rank >= 0x80000000, rank - 0x80000000, -1 - rank)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _cut_off(
    row: tl.tensor,
    banned: tl.tensor,
    highest: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """Returns the largest cut-off at or above which the tokens' weights exceed `wanted`.

    With a sharpness of 0, every token weighs 1.
    """
    rank = tl.full([], 0, tl.int64)
    for digit in range(16 if CAP > 0 else row.dtype.element_ty.primitive_bitwidth // 2):
        unit = tl.full([], 1, tl.int64) << (30 - 2 * digit)
        low, middle = _as_float(rank + unit), _as_float(rank + 2 * unit)
        high = _as_float(rank + 3 * unit)
        from_low = tl.zeros([GROUPS], tl.float32)
        from_middle = tl.zeros([GROUPS], tl.float32)
        from_high = tl.zeros([GROUPS], tl.float32)
        for start in tl.range(0, VOCAB, GROUPS * WIDTH, num_stages=3):
            _, x = _read(row, start, banned, CAP, VOCAB, GROUPS)
            weight = tl.exp((x - highest) * sharpness)
            from_low += tl.sum(tl.where(x >= low, weight, 0.0), 1)
            from_middle += tl.sum(tl.where(x >= middle, weight, 0.0), 1)
            from_high += tl.sum(tl.where(x >= high, weight, 0.0), 1)
        steps = tl.where(tl.sum(from_low) > wanted, 1, 0)
        steps = tl.where(tl.sum(from_middle) > wanted, 2, steps)
        rank += unit * tl.where(tl.sum(from_high) > wanted, 3, steps)
    return tl.where(rank > 0, _as_float(rank), NEVER)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _draw(
    row: tl.tensor,
    banned: tl.tensor,
    highest: tl.tensor,
    sharpness: tl.tensor,
    cut: tl.tensor,
    key: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Draws by Gumbel-max among the logits from `cut` up. Also returns `_survey`'s sums."""
    first = tl.load(key).to(tl.uint32, bitcast=True)
    second = tl.load(key + 1).to(tl.uint32, bitcast=True)
    peak = tl.full([GROUPS], NEVER, tl.float32)
    best = tl.zeros([GROUPS], tl.int32)
    mass = tl.zeros([GROUPS], tl.float32)
    moment = tl.zeros([GROUPS], tl.float32)
    for start in range(0, VOCAB, GROUPS * WIDTH):
        ids, x = _read(row, start, banned, CAP, VOCAB, GROUPS)
        z = tl.where((x >= cut) & (x > NEVER), (x - highest) * sharpness, NEVER)
        bits = _mix(_mix(ids.to(tl.uint32) * 0x9E3779B1 + first) ^ second)
        noisy = z - tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608.0))
        top = tl.max(noisy, 1)
        best = tl.where(top > peak, tl.min(tl.where(noisy == top[:, None], ids, VOCAB), 1), best)
        peak = tl.maximum(top, peak)
        weight = tl.exp(z)
        mass += tl.sum(weight, 1)
        moment += tl.sum(weight * z, 1)
    return tl.min(tl.where(peak == tl.max(peak), best, VOCAB)), tl.sum(mass), tl.sum(moment)


@triton.jit(do_not_specialize=["banned"])
def _pick(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    confidences: tl.tensor,
    entropies: tl.tensor,
    banned: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    at = tl.program_id(0)
    row = logits + at.to(tl.int64) * VOCAB
    temperature = tl.load(temperatures + at)
    sharpness = 1.0 / tl.where(temperature != 0, tl.abs(temperature), 1.0)
    token, highest, mass, moment = _survey(row, banned, sharpness, CAP, VOCAB, GROUPS)
    weight = 1.0
    if temperature > 0:
        top_k, top_p, key = tl.load(top_ks + at), tl.load(top_ps + at), keys + 2 * at
        cut = tl.full([], NEVER, tl.float32)
        if top_k > 0:
            cut = _cut_off(
                row, banned, highest, 0.0, top_k.to(tl.float32) - 0.5, CAP, VOCAB, GROUPS
            )
            if top_p < 1:
                token, mass, moment = _draw(
                    row, banned, highest, sharpness, cut, key, CAP, VOCAB, GROUPS
                )
        if top_p < 1:
            nucleus = _cut_off(row, banned, highest, sharpness, top_p * mass, CAP, VOCAB, GROUPS)
            cut = tl.maximum(cut, nucleus)
        token, mass, moment = _draw(row, banned, highest, sharpness, cut, key, CAP, VOCAB, GROUPS)
        weight = tl.exp((capped(tl.load(row + token), CAP) - highest) * sharpness)
    tl.store(tokens + at, token)
    tl.store(confidences + at, weight / mass)
    tl.store(entropies + at, tl.log(mass) - moment / mass)


def pick(logits: Tensor, sampling: Sampling, banned: int, cap: float | None = None) -> Picks:
    rows, vocab = logits.shape
    picks = Picks(
        *(logits.new_empty(rows, dtype=t) for t in (torch.int32, torch.float32, torch.float32))
    )
    _pick[(rows,)](logits, *sampling, *picks, banned, cap or 0.0, vocab, **_options(logits))
    return picks


@triton.jit(do_not_specialize=["banned"])
def _rank(
    logits: tl.tensor,
    tokens: tl.tensor,
    confidences: tl.tensor,
    out: tl.tensor,
    banned: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    at, column = tl.program_id(0), tl.arange(0, 4)
    row, token = logits + at.to(tl.int64) * VOCAB, tl.load(tokens + at)
    tl.store(row + token, NEVER)
    tl.debug_barrier()
    second, _, mass, _ = _survey(row, banned, 1.0, 0.0, VOCAB, GROUPS)
    bits = tl.where(column == 2, tl.load(confidences + at), 1 / mass).to(tl.int32, bitcast=True)
    tl.store(
        out + 4 * at + column, tl.where(column < 2, tl.where(column == 0, token, second), bits)
    )


def rank(logits: Tensor, picks: Picks, banned: int, out: Tensor) -> None:
    """`out` may be pinned host memory."""
    rows, vocab = logits.shape
    _rank[(rows,)](logits, picks.token, picks.confidence, out, banned, vocab, **_options(logits))


def _options(logits: Tensor) -> dict[str, object]:
    groups = min(1024, power_of_two(logits.shape[1] // 16, 16))
    return {"GROUPS": groups, "num_warps": max(1, groups // 64), **chained(logits.device)}
