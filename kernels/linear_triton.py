"""Matrix products through cuBLAS, with their quantisation and activation in Triton."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kernels import linear as reference
from kernels.launch import begin, ceil_div, chained, power_of_two
from kernels.linear import FP8, FP8_MAX, SMALLEST_SCALE, Quantized, Weight

LIMIT = tl.constexpr(FP8_MAX)
FLOOR = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def _quantize(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    wide = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide)) / LIMIT, FLOOR)
    scaled = tl.clamp(wide / scale, -LIMIT, LIMIT)
    tl.store(values + row * WIDTH + columns, scaled.to(tl.float8e4nv), columns < WIDTH)
    tl.store(scales + row, scale)


def quantize(x: Tensor) -> Quantized:
    rows, width = x.shape
    out = Quantized(torch.empty_like(x, dtype=FP8), x.new_empty(rows, dtype=torch.float32))
    block = power_of_two(width)
    warps = min(16, max(1, block // 512))
    _quantize[(rows,)](
        x, out.values, out.scales, width, block, num_warps=warps, **chained(x.device)
    )
    return out


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, Quantized):
        return F.linear(x, weight, bias)
    if x.dtype != torch.bfloat16 or any(size % 16 for size in weight.shape):
        return reference.linear(x, weight, bias)  # the FP8 matrix units take no other
    rows = quantize(x)
    scales = rows.scales[:, None], weight.scales[None]
    return torch._scaled_mm(rows.values, weight.values.T, *scales, bias=bias, out_dtype=x.dtype)


@triton.jit
def _silu_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INNER
    gate = tl.load(gate_up + row * 2 * INNER + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * INNER + columns, inside).to(tl.float32)
    tl.store(out + row * INNER + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, inner)
    block = min(2048, power_of_two(inner))
    _silu_mul[(rows, ceil_div(inner, block))](gate_up, out, inner, block, **chained(out.device))
    return out
