"""Dense matrix products: cuBLAS for many tokens, and a kernel of our own for few.

With few tokens, a product takes as long as one read of its weights. Our kernel begins that read
while the previous kernel still runs. It needs no extra kernel for the activation or for the sum of
partial results.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kernels import linear as reference
from kernels.launch import (
    begin,
    ceil_div,
    chained,
    fetch,
    power_of_two,
    processors,
    stages_that_fit,
)
from kernels.linear import GROUP, Quantized, Rows, Weight, exact
from kernels.quantize_triton import GROUP_COLUMNS, operands, quantize, scale_groups

FEW_TOKENS = 64
BAND = tl.constexpr(8)
CUBLAS_TILE = (128, 192)  # outputs, tokens


class Tiling(NamedTuple):
    outputs: int
    depth_bytes: int  # of a row, in one step of the sum
    splits: int  # parts of the sum, each with programs of its own
    stages: int
    ahead_bytes: int  # of each row, fetched into L2 before the input is ready
    tokens: int = FEW_TOKENS  # of a tile, at most
    warps: int = 4


@triton.jit
def activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """Returns SiLU, or GELU in its tanh form, since (1 + tanh(y)) / 2 is sigmoid(2 y)."""
    return x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x) if GELU else x)


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,  # of the depth, for one split
    AHEAD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
    GROUPS: tl.constexpr = 0,  # of scales in a row of w, if it has several
    GELU: tl.constexpr = False,
    MANY: tl.constexpr = False,  # tiles of tokens
) -> None:
    split, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    token = tl.arange(0, BLOCK_M)
    if MANY:  # a band of tiles goes through the weights together, and so shares them in L2
        STRIPS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
        band, at = tl.program_id(0) // (BAND * STRIPS), tl.program_id(0) % (BAND * STRIPS)
        tiles = tl.minimum(tl.cdiv(tokens, BLOCK_M) - band * BAND, BAND)
        first = at // tiles * BLOCK_N
        token += (band * BAND + at % tiles) * BLOCK_M
    if CHAINED and AHEAD > 0:
        # One piece for each of 128 threads.
        PIECES: tl.constexpr = 128 // BLOCK_N
        piece = tl.arange(0, 128)
        start = w + ((first + piece // PIECES) % OUTPUTS).to(tl.int64) * DEPTH + split * SHARE
        start += piece % PIECES * (AHEAD // PIECES)
        SIZE: tl.constexpr = AHEAD // PIECES * w.dtype.element_ty.primitive_bitwidth // 8
        fetch(start, SIZE)
        if GATED:
            fetch(start + OUTPUTS * DEPTH, SIZE)
    begin(CHAINED)

    output = first + tl.arange(0, BLOCK_N)
    row, k = output % OUTPUTS, split * SHARE + tl.arange(0, BLOCK_K)
    left = w + row.to(tl.int64)[:, None] * DEPTH + k[None, :]
    right = x + token[None, :] * DEPTH + k[:, None]
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(0, SHARE, BLOCK_K):
        columns = tl.load(right + step, (token < tokens)[None, :], 0.0)
        if GROUPS > 0:
            scales = w_scales + row * GROUPS + (split * SHARE + step) // GROUP_COLUMNS
            total += tl.dot(tl.load(left + step), columns) * tl.load(scales)[:, None]
            if GATED:
                rows = tl.load(left + OUTPUTS * DEPTH + step)
                up += tl.dot(rows, columns) * tl.load(scales + OUTPUTS * GROUPS)[:, None]
        else:
            total = tl.dot(tl.load(left + step), columns, total, input_precision="ieee")
            if GATED:
                rows = tl.load(left + OUTPUTS * DEPTH + step)
                up = tl.dot(rows, columns, up, input_precision="ieee")

    if GROUPS > 0:
        scale = tl.load(x_scales + token, token < tokens, 0.0)[None, :]
        total, up = total * scale, up * scale
    elif w_scales is not None:
        scale = tl.load(x_scales + token, token < tokens, 0.0)[None, :]
        total *= tl.load(w_scales + row)[:, None] * scale
        if GATED:
            up *= tl.load(w_scales + row + OUTPUTS)[:, None] * scale
    if GATED:
        total = activate(total, GELU) * up
    part = token[None, :] * (DEPTH // SHARE) + split
    wanted = (token < tokens)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + part * OUTPUTS + output[:, None], total, wanted)


def choose_tiling(tokens: int, outputs: int, gated: bool, splittable: bool, cores: int) -> Tiling:
    """Chooses about one program per core, with the deepest pipeline that fits an H100."""
    splits = min(8, max(1, power_of_two(cores // ceil_div(outputs, 64) + 1) // 2))
    splits = splits if splittable else 1
    if tokens > 32:
        return Tiling(64, 256, splits, 4, 0)
    return Tiling(64, 256, splits, 5, 1024) if gated else Tiling(64, 512, splits, 4, 1024)


def product(x: Rows, w: Weight, gated: bool, tiling: Tiling, gelu: bool = False) -> Tensor:
    """Returns the product as [tokens, splits, outputs]. Tile sizes shrink to divide the depth."""
    inputs, x = operands(x, w), exact(x)
    tokens, (rows, depth) = len(x), w.shape
    outputs = rows // 2 if gated else rows
    itemsize, divisor = inputs[0].element_size(), depth & -depth
    groups = scale_groups(w)
    step = min(GROUP if groups else tiling.depth_bytes // itemsize, divisor)
    splits = min(tiling.splits, divisor // step)
    out = x.new_empty(tokens, splits, outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    columns = min(power_of_two(tokens, 16), tiling.tokens)
    stage_bytes = (tiling.outputs * (1 + gated) + columns) * step * itemsize
    _linear[(ceil_div(outputs, tiling.outputs) * ceil_div(tokens, columns), splits)](
        *inputs,
        out,
        tokens,
        GATED=gated,
        OUTPUTS=outputs,
        DEPTH=depth,
        SHARE=depth // splits,
        AHEAD=min(tiling.ahead_bytes // itemsize, depth // splits) // 128 * 128,
        BLOCK_M=columns,
        BLOCK_N=tiling.outputs,
        BLOCK_K=step,
        GROUPS=groups,
        GELU=gelu,
        MANY=tokens > FEW_TOKENS,
        num_warps=tiling.warps,
        num_stages=stages_that_fit(tiling.stages, stage_bytes, x.device),
        **chained(x.device),
    )
    return out


def _ours(
    x: Rows, w: Weight, gated: bool = False, splittable: bool = False, gelu: bool = False
) -> Tensor | None:
    if (tokens := len(exact(x))) > FEW_TOKENS or w.shape[1] % 32:
        return None
    outputs = w.shape[0] // (1 + gated)
    tiling = choose_tiling(tokens, outputs, gated, splittable, processors(exact(x).device))
    return product(x, w, gated, tiling, gelu)


def _cublas(given: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
    x = exact(given)
    if not isinstance(weight, Quantized):
        return F.linear(x, weight, bias)
    if weight.grouped:  # cuBLAS takes such scales only on some cards
        return F.linear(x, weight.multiplied_out(x.dtype), bias)
    if x.dtype != torch.bfloat16 or any(size % 16 for size in weight.shape):
        return reference.linear(x, weight, bias)  # the FP8 matrix units take no other
    rows = quantize(given)
    scales = rows.scales[:, None], weight.scales[None]
    return torch._scaled_mm(rows.values, weight.values.T, *scales, bias=bias, out_dtype=x.dtype)


def linear(x: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
    out = _ours(x, weight) if bias is None else None
    return _cublas(x, weight, bias) if out is None else out[:, 0]


def partial_linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Returns the product, perhaps as [tokens, parts, outputs] for `add_norm` to sum."""
    if bias is not None:
        return _cublas(x, weight, bias)
    if (out := _ours(x, weight, splittable=True)) is not None:
        return out
    (outputs, depth), tokens = weight.shape, len(x)
    tiles = ceil_div(outputs, CUBLAS_TILE[0]) * ceil_div(tokens, CUBLAS_TILE[1])
    halves = depth >= 4096 and depth % 32 == 0 and 2 * tiles <= processors(x.device)
    if isinstance(weight, Quantized) or not halves:
        return _cublas(x, weight)
    # Too few of cuBLAS's best tiles would fill the GPU, so each half of the sum gets its own.
    out = x.new_empty(tokens, 2, outputs)
    left, right = (
        x.view(tokens, 2, -1).transpose(0, 1),
        weight.view(outputs, 2, -1).permute(1, 2, 0),
    )
    torch.bmm(left, right, out=out.transpose(0, 1))
    return out


def gated_linear(x: Rows, gate_up: Weight, gelu: bool = False) -> Tensor:
    out = _ours(x, gate_up, gated=True, gelu=gelu)
    return gate(_cublas(x, gate_up), gelu) if out is None else out[:, 0]


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < INNER
    gate = tl.load(gate_up + row * 2 * INNER + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * INNER + columns, inside).to(tl.float32)
    tl.store(out + row * INNER + columns, activate(gate, GELU) * up, inside)


def gate(gate_up: Tensor, gelu: bool) -> Tensor:
    rows, inner = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, inner)
    block = min(2048, power_of_two(inner))
    _gate[(rows, ceil_div(inner, block))](gate_up, out, inner, block, gelu, **chained(out.device))
    return out
