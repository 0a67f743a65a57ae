"""Quantises activations to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, ceil_div, chained, power_of_two
from kernels.linear import (
    FP8,
    FP8_MAX,
    GROUP,
    SMALLEST_SCALE,
    Quantized,
    Rounded,
    Rows,
    Weight,
    exact,
)

# Many programs of fewer values would end faster than they can be started.
FEW_ROWS, LEAST_PROGRAM = 1024, 4096
LIMIT = tl.constexpr(FP8_MAX)
FLOOR = tl.constexpr(SMALLEST_SCALE)
GROUP_COLUMNS = tl.constexpr(GROUP)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + columns, (row < rows) & (columns < WIDTH)
    narrow, scale = quantized(tl.load(x + at, inside, 0.0).to(tl.float32))
    tl.store(values + at, narrow, inside)
    tl.store(scales + row, scale, row < rows)


@triton.jit
def quantized(rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns float32 rows in FP8, and their scales with a last dimension of 1."""
    scale = tl.maximum(tl.max(tl.abs(rows), -1, keep_dims=True) / LIMIT, FLOOR)
    return tl.clamp(rows / scale, -LIMIT, LIMIT).to(tl.float8e4nv), scale


def empty_quantized(x: Tensor) -> Quantized:
    return Quantized(torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32))


def quantize(x: Rows) -> Quantized:
    if isinstance(x, Rounded):
        return x.fp8
    (rows, width), out = x.shape, empty_quantized(x)
    block = power_of_two(width)
    together = max(1, LEAST_PROGRAM // block) if rows > FEW_ROWS else 1
    sizes, warps = (width, together, block), min(16, ceil_div(together * block, 512))
    _quantize[(ceil_div(rows, together),)](
        x, out.values, out.scales, rows, *sizes, num_warps=warps, **chained(x.device)
    )
    return out


def operands(x: Rows, w: Weight) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """Returns x, its scales, w and its scales. x is quantised if w is."""
    if not isinstance(w, Quantized):
        return exact(x), None, w, None
    rows = quantize(x)
    return rows.values, rows.scales, w.values, w.scales


def scale_groups(w: Weight) -> int:
    """Returns the scales in a row of w, or 0 if it has no more than one."""
    return w.scales.shape[-1] if isinstance(w, Quantized) and w.grouped else 0
