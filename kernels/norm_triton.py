"""The sum over experts, the residual add and RMS norm in one kernel."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, chained, power_of_two
from kernels.linear import Rounded, Rows, Weight, is_fp8, reads_only_fp8
from kernels.quantize_triton import empty_quantized, quantized


@triton.jit
def _row(x: tl.tensor, row: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(x + row * HIDDEN + columns, columns < HIDDEN, 0.0).to(tl.float32)


@triton.jit
def _add_parts(
    total: tl.tensor, x: tl.tensor, token: tl.tensor, PARTS: tl.constexpr, HIDDEN: tl.constexpr
) -> tl.tensor:
    for part in tl.static_range(PARTS):
        total += _row(x, token * PARTS + part, HIDDEN, total.shape[0])
    return total


@triton.jit
def _normed(row: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row) / HIDDEN + eps)


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    gain = _row(weight, 0, HIDDEN, BLOCK)
    begin(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    at, inside = token * HIDDEN + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < HIDDEN
    total = _add_parts(_row(residual, token, HIDDEN, BLOCK), x, token, PARTS, HIDDEN)
    tl.store(residual + at, total, inside)
    normed = _normed(total, eps, HIDDEN) * gain
    if out is not None:
        tl.store(out + at, normed, inside)
    if values is not None:
        narrow, scale = quantized(normed)
        tl.store(values + at, narrow, inside)
        tl.store(scales + token + tl.arange(0, 1), scale)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *readers: Weight) -> Rows:
    (tokens, hidden), fp8 = residual.shape, any(map(is_fp8, readers))
    only_fp8 = fp8 and all(reads_only_fp8(matrix, residual.dtype) for matrix in readers)
    out = residual.new_empty(tokens, 0 if only_fp8 else hidden)
    rounded = empty_quantized(residual) if fp8 else None
    narrow = (rounded.values, rounded.scales) if rounded else (None, None)
    outs = None if only_fp8 else out, *narrow
    _add_norm[(tokens,)](x, residual, weight, *outs, eps, _parts(x), hidden, **_options(residual))
    return Rounded(out, rounded) if rounded else out


@triton.jit
def _sandwich_norm(
    first: tl.tensor,
    second: tl.tensor,
    gains: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    FIRST_PARTS: tl.constexpr,
    SECOND_PARTS: tl.constexpr,
    NORMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, zero = _row(residual, token, HIDDEN, BLOCK), tl.zeros([BLOCK], tl.float32)
    one = _add_parts(zero, first, token, FIRST_PARTS, HIDDEN)
    other = _add_parts(zero, second, token, SECOND_PARTS, HIDDEN)
    one = _normed(one, eps, HIDDEN) * _row(gains, 0, HIDDEN, BLOCK)
    if SECOND_PARTS > 0:
        one += _normed(other, eps, HIDDEN) * _row(gains, 1, HIDDEN, BLOCK)
        one = _normed(one, eps, HIDDEN) * _row(gains, 2, HIDDEN, BLOCK)
    total += one
    if scales is not None:
        total *= tl.load(scales + token).to(tl.float32)
    tl.store(residual + token * HIDDEN + columns, total, columns < HIDDEN)
    total = _normed(total, eps, HIDDEN)
    for norm in tl.static_range(NORMS):
        at = (norm * tl.num_programs(0) + token) * HIDDEN + columns
        tl.store(out + at, total * _row(weights, norm, HIDDEN, BLOCK), columns < HIDDEN)


def sandwich_norm(
    branches: Sequence[Tensor],
    gains: Tensor,
    residual: Tensor,
    weights: Tensor,
    eps: float,
    scales: Tensor | None = None,
) -> Tensor:
    (tokens, hidden), first = residual.shape, branches[0]
    second = branches[1] if len(branches) > 1 else None
    out = residual.new_empty(len(weights), tokens, hidden)
    sizes = _parts(first), 0 if second is None else _parts(second), len(weights), hidden
    _sandwich_norm[(tokens,)](
        first, second, gains, scales, residual, weights, out, eps, *sizes, **_options(residual)
    )
    return out


def _parts(x: Tensor) -> int:
    return x.shape[1] if x.ndim == 3 else 1


def _options(residual: Tensor) -> dict[str, object]:
    block = power_of_two(residual.shape[1])
    return {"BLOCK": block, "num_warps": min(8, max(1, block // 256)), **chained(residual.device)}
