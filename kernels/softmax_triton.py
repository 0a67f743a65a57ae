"""Whole rows of logits for a self-conditioned model, with as few reads of them as can be."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, ceil_div, chained, power_of_two
from kernels.pick import Picks
from kernels.pick_triton import capped

STRETCH = 4096  # columns for one program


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
    x = capped(tl.load(raw + row * VOCAB + at, at < VOCAB, 0.0), CAP)
    tl.store(out + row * WIDTH + at, tl.where(at < VOCAB, x, -float("inf")), at < WIDTH)


def cap_logits(raw: Tensor, cap: float | None, spare: int) -> Tensor:
    (rows, vocab), width = raw.shape, raw.shape[1] + spare
    out, block = raw.new_empty(rows, width, dtype=torch.float32), min(2048, power_of_two(width))
    _cap_logits[(ceil_div(width, block), rows)](
        raw, out, cap or 0.0, vocab, width, block, **chained(raw.device)
    )
    return out


@triton.jit
def _probabilities(
    logits: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    confidences: tl.tensor,
    out: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = capped(tl.load(logits + row * WIDTH + at, at < COLUMNS, 0.0), CAP)
    best = capped(tl.load(logits + row * WIDTH + tl.load(tokens + row)), CAP)
    weight = tl.exp(tl.minimum(x - best, 0.0) * (1 / tl.load(temperatures + row)))
    tl.store(out + row * COLUMNS + at, weight * tl.load(confidences + row), at < COLUMNS)


def probabilities(
    logits: Tensor, cap: float | None, temperatures: Tensor, likeliest: Picks, out: Tensor
) -> None:
    rows, columns = out.shape
    given = logits, temperatures, likeliest.token, likeliest.confidence
    block = min(STRETCH, power_of_two(columns))
    _probabilities[(ceil_div(columns, block), rows)](
        *given, out, cap or 0.0, logits.shape[1], columns, block, **chained(out.device)
    )
