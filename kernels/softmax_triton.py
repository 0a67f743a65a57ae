"""Whole rows of logits for a self-conditioned model, with as few reads of them as can be."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, ceil_div, chained, power_of_two

STRETCH = 8192  # columns for one program
NEVER = tl.constexpr(-1e30)  # finite, so that it can be subtracted from itself


@triton.jit
def _cap_logits(
    raw: tl.tensor,
    out: tl.tensor,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(raw + row * VOCAB + at, at < VOCAB, 0.0).to(tl.float32)
    if CAP > 0:
        x = 2 * CAP * tl.sigmoid(x * (2 / CAP)) - CAP
    tl.store(out + row * WIDTH + at, tl.where(at < VOCAB, x, -float("inf")), at < WIDTH)


def cap_logits(raw: Tensor, cap: float | None, spare: int) -> Tensor:
    (rows, vocab), width = raw.shape, raw.shape[1] + spare
    out, block = raw.new_empty(rows, width, dtype=torch.float32), min(2048, power_of_two(width))
    _cap_logits[(ceil_div(width, block), rows)](
        raw, out, cap or 0.0, vocab, width, block, **chained(raw.device)
    )
    return out


@triton.jit
def _softmax(
    logits: tl.tensor,
    temperatures: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,  # None to write each stretch's log-sum-exp, which the next launch reads
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_S: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row, stretch, stretches = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    at = stretch * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * WIDTH + at, at < COLUMNS, -float("inf"))
    x = tl.maximum(x * (1 / tl.load(temperatures + row)), NEVER)
    if out is None:
        tl.store(log_sums + row * stretches + stretch, _log_sum_exp(x))
    else:
        every = tl.arange(0, BLOCK_S)
        whole = _log_sum_exp(tl.load(log_sums + row * stretches + every, every < stretches, NEVER))
        tl.store(out + row * COLUMNS + at, tl.exp(x - whole), at < COLUMNS)


@triton.jit
def _log_sum_exp(x: tl.tensor) -> tl.tensor:
    peak = tl.max(x)
    return peak + tl.log(tl.sum(tl.exp(x - peak)))


def probabilities(logits: Tensor, temperatures: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    (rows, width), block = logits.shape, min(STRETCH, power_of_two(columns))
    stretches, out = ceil_div(columns, block), logits.new_empty(len(logits), columns, dtype=dtype)
    log_sums, sizes = logits.new_empty(rows, stretches), (width, columns, block)
    for target in (None, out):
        _softmax[(stretches, rows)](
            logits,
            temperatures,
            log_sums,
            target,
            *sizes,
            power_of_two(stretches),
            num_warps=8,
            **chained(out.device),
        )
    return out
