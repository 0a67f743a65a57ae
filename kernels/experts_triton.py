"""All of a layer's experts in two grouped matrix products, reading each expert's weights once.

The weights are the left operand. The matrix units want 64 rows there but only 16 columns on the
right, and an expert often has just a token or two.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernels.experts import Mixture
from kernels.launch import begin, ceil_div, chained, power_of_two, stages_that_fit
from kernels.layout import Layout
from kernels.linear import GROUP, Rows, Weight, exact
from kernels.linear_triton import activate
from kernels.quantize_triton import GROUP_COLUMNS, operands, scale_groups
from kernels.route_triton import Queues, route


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth_bytes: int  # of a row, in one step of the sum
    warps: int
    stages: int
    widths: int = 1  # of a tile: `tokens`, half as many, and so on


# By the mean length of a queue, up to: the tilings of (gate and up, down). Tuned on an H100.
TILINGS = (
    (6, Tiling(16, 64, 256, 4, 3), Tiling(16, 128, 128, 4, 3)),
    (20, Tiling(64, 64, 128, 4, 3, 3), Tiling(64, 128, 128, 8, 3, 3)),
    (96, Tiling(128, 64, 128, 4, 3, 3), Tiling(64, 128, 128, 4, 3, 3)),
    (float("inf"), Tiling(128, 64, 128, 4, 3, 3), Tiling(128, 128, 128, 4, 3, 3)),
)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    entries: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    GATED: tl.constexpr,  # x has a row per token and w is gate then up; else a row per entry
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
    GROUPS: tl.constexpr = 0,  # of scales in a row of w, if it has several
    GELU: tl.constexpr = False,
) -> None:
    begin(CHAINED)
    STRIPS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS

    # Tiles are numbered through the queues, from the shared experts' down to expert 0's.
    order = tl.arange(0, BLOCK_E)
    length = tl.minimum(tl.load(lengths + EXPERTS - 1 - order, order < EXPERTS, 0), tokens)
    tiles = tl.cdiv(length, BLOCK_M)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = EXPERTS - 1 - tl.sum(passed.to(tl.int32))
    if expert < 0:
        return
    first = (tile - tl.sum(tl.where(passed, tiles, 0))) * BLOCK_M
    waiting = tl.minimum(tl.load(lengths + expert), tokens) - first
    queue = entries + expert * tokens + first

    # Queues are uneven and a last tile is seldom full, so it takes the least width that holds it.
    for halvings in tl.static_range(WIDTHS):
        fits = (waiting <= BLOCK_M >> halvings) | (halvings == 0)
        if fits & ((waiting > BLOCK_M >> (halvings + 1)) | (halvings == WIDTHS - 1)):
            _tile(
                x,
                x_scales,
                w,
                w_scales,
                out,
                weights,
                queue,
                waiting,
                expert,
                strip,
                GATED,
                PARTS,
                OUTPUTS,
                DEPTH,
                BLOCK_M >> halvings,
                BLOCK_N,
                BLOCK_K,
                GROUPS,
                GELU,
            )


@triton.jit
def _tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    queue: tl.tensor,
    waiting: tl.tensor,
    expert: tl.tensor,
    strip: tl.tensor,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUPS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    queued = tl.arange(0, BLOCK_M) < waiting
    entry = tl.load(queue + tl.arange(0, BLOCK_M), queued, 0).to(tl.int64)
    source = entry // PARTS if GATED else entry

    output = strip * BLOCK_N + tl.arange(0, BLOCK_N)
    row = expert.to(tl.int64) * OUTPUTS * (2 if GATED else 1) + output % OUTPUTS
    k = tl.arange(0, BLOCK_K)
    left = w + row[:, None] * DEPTH + k[None, :]
    right = x + source[None, :] * DEPTH + k[:, None]
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        inside = k < (BLOCK_K if DEPTH % BLOCK_K == 0 else DEPTH - start)
        columns = tl.load(right + start, inside[:, None] & queued[None, :], 0.0)
        rows = tl.load(left + start, inside[None, :], 0.0)
        if GROUPS > 0:
            scales = w_scales + row * GROUPS + start // GROUP_COLUMNS
            total += tl.dot(rows, columns) * tl.load(scales)[:, None]
            if GATED:
                rows = tl.load(left + OUTPUTS * DEPTH + start, inside[None, :], 0.0)
                up += tl.dot(rows, columns) * tl.load(scales + OUTPUTS * GROUPS)[:, None]
        else:
            total = tl.dot(rows, columns, total, input_precision="ieee")
            if GATED:
                rows = tl.load(left + OUTPUTS * DEPTH + start, inside[None, :], 0.0)
                up = tl.dot(rows, columns, up, input_precision="ieee")

    if GROUPS > 0:
        scale = tl.load(x_scales + source)[None, :]
        total, up = total * scale, up * scale
    elif w_scales is not None:
        scale = tl.load(x_scales + source)[None, :]
        total *= tl.load(w_scales + row)[:, None] * scale
        if GATED:
            up *= tl.load(w_scales + row + OUTPUTS)[:, None] * scale
    if GATED:
        total = activate(total, GELU) * up
    else:
        total *= tl.load(weights + entry)[None, :]
    wanted = queued[None, :] & (output < OUTPUTS)[:, None]
    tl.store(out + entry[None, :] * OUTPUTS + output[:, None], total, wanted)


def product(
    x: Rows, w: Weight, queues: Queues, gated: bool, tiling: Tiling, gelu: bool = False
) -> Tensor:
    """Returns [entries, outputs]: act(gate) * up if gated, else down times the routing weight."""
    (count, rows, depth), (tokens, parts) = w.shape, queues.weights.shape
    outputs = rows // 2 if gated else rows
    inputs, x = operands(x, w), exact(x)
    out = x.new_empty(tokens * parts, outputs)
    strip = min(tiling.outputs, power_of_two(outputs, 16))
    step = min(tiling.depth_bytes // inputs[0].element_size(), power_of_two(depth, 32))
    if groups := scale_groups(w):
        step = min(step, GROUP)
    stage_bytes = (strip * (1 + gated) + tiling.tokens) * tiling.depth_bytes
    most_tiles = min(len(out), count + len(out) // tiling.tokens)
    _product[(most_tiles * ceil_div(outputs, strip),)](
        *inputs,
        out,
        queues.lengths,
        queues.entries,
        queues.weights,
        tokens,
        GATED=gated,
        EXPERTS=count,
        PARTS=parts,
        OUTPUTS=outputs,
        DEPTH=depth,
        WIDTHS=tiling.widths,
        BLOCK_E=power_of_two(count),
        BLOCK_M=tiling.tokens,
        BLOCK_N=strip,
        BLOCK_K=step,
        GROUPS=groups,
        GELU=gelu,
        num_warps=tiling.warps,
        num_stages=stages_that_fit(tiling.stages, stage_bytes, x.device),
        **chained(x.device),
    )
    return out


def experts(
    x: Rows,
    mixture: Mixture,
    layout: Layout,
    routed_by: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """Returns the weighted outputs [tokens, parts, hidden]. `add_norm` sums the parts."""
    tokens, hidden = exact(x).shape
    mean_queue = tokens * mixture.top_k / len(mixture.router)
    up, down = next((up, down) for longest, up, down in TILINGS if mean_queue <= longest)
    queues = route(exact(x) if routed_by is None else routed_by, mixture, layout, invariant)
    inner = product(x, mixture.gate_up, queues, True, up, mixture.gelu)
    return product(inner, mixture.down, queues, False, down).view(tokens, -1, hidden)
