"""Launches product.cu, for a dense matrix or for a layer's experts."""

from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.hopper import wgmma
from kernels.hopper.runtime import ROW_BYTES, Axis, Code, Kernel, TensorMap, build, tensor_map
from kernels.launch import ceil_div, processors
from kernels.linear import Quantized, Rows, Weight, exact
from kernels.quantize_triton import operands
from kernels.route_triton import Queues

PROBLEM = "9P6i"  # the layout of its struct
# Of shared memory, left by the narrowest tiles. The product can then start to fetch its weights on
# a core where a norm still runs.
SPARE_BYTES = 8 * 1024


class Activation(IntEnum):
    """With one, the matrix is gate then up, and the product is activation(gate) * up."""

    NONE = 0
    SILU = 1
    GELU = 2


class Shape(NamedTuple):
    """The tiles that a kernel is compiled for."""

    consumers: int  # groups of four warps that multiply
    slabs: int  # of 64 rows of weights, for each consumer
    widest: int  # in tokens
    step: int = 8  # between the widths

    @property
    def rows(self) -> int:
        return 64 * self.consumers * self.slabs


DENSE_SHAPES = Shape(1, 1, 128), Shape(2, 1, 256), Shape(3, 1, 192), Shape(2, 2, 184)
EXPERT_SHAPES = Shape(2, 1, 128, 16), Shape(2, 2, 176, 16)
NO_QUEUES = (None,) * len(Queues._fields)


class Tiling(NamedTuple):
    shape: Shape
    width: int  # tokens in a tile, at most
    splits: int = 1  # parts of the sum


def suits(w: Weight) -> bool:
    """Says whether the kernel can read a matrix, or a stack of them once it is in panels."""
    rows, depth = w.shape[-2:]
    return not (isinstance(w, Quantized) and w.grouped) and rows % 32 == 0 and depth % 16 == 0


def in_panels(w: Weight) -> Weight:
    """Turns [experts, rows, depth] into [experts, steps, rows, a step's columns].

    What a tile reads in one step then lies together, which the memory serves a little faster.
    """
    if isinstance(w, Quantized):
        return Quantized(_in_panels(w.values), w.scales)
    return _in_panels(w)


def _in_panels(values: Tensor) -> Tensor:
    raw = values.view(torch.uint8)
    if missing := -raw.shape[2] % ROW_BYTES:
        raw = F.pad(raw, (0, missing))
    words = raw.view(torch.int64).unflatten(2, (-1, ROW_BYTES // 8))
    return words.transpose(1, 2).contiguous().view(values.dtype)


def compiled(shape: Shape, fp8: bool, activation: Activation, experts: int) -> Code:
    constants = {
        "FP8": fp8,
        "ACTIVATION": activation,
        "EXPERTS": experts,
        "CONSUMERS": shape.consumers,
        "SLABS": shape.slabs,
        "WIDEST": shape.widest,
        "WIDTH_STEP": shape.step,
    }
    header = wgmma.from_shared(
        range(shape.step, shape.widest + 1, shape.step), "e4m3" if fp8 else "bf16"
    )
    name = "hopper_product" if experts else "hopper_linear"
    return build("product.cu", name, PROBLEM, constants, header)


@cache
def _kernels(
    fp8: bool, activation: Activation, experts: int, device: torch.device
) -> dict[Shape, Kernel]:
    """Compiles every shape at once, so that no later pass waits for the compiler."""
    shapes = EXPERT_SHAPES if experts else DENSE_SHAPES
    with ThreadPoolExecutor() as pool:
        codes = pool.map(lambda shape: compiled(shape, fp8, activation, experts), shapes)
    return {
        shape: Kernel(code, 128 * (shape.consumers + 1), device)
        for shape, code in zip(shapes, codes, strict=True)
    }


def product(
    x: Rows, w: Weight, activation: Activation, tiling: Tiling, queues: Queues | None = None
) -> Tensor:
    """Returns [tokens * splits, outputs].

    With queues, `w` is in panels, and the result is that of `experts_triton.product`. Down must
    follow this kernel's gate and up, since it reads the queues before that has ended.
    """
    (rows, x_scales, values, w_scales), x = operands(x, w), exact(x)
    shape, halves, blocks = tiling.shape, 1 + bool(activation), processors(x.device)
    outputs, row_bytes = w.shape[-2] // halves, rows.shape[1] * rows.element_size()
    assert rows.is_contiguous() and ceil_div(row_bytes, ROW_BYTES) % tiling.splits == 0
    stored = values.data_ptr(), values.shape, values.element_size()
    weights = by_token = _weights_map(*stored, shape, halves)
    if queues:
        tokens, parts = queues.weights.shape
    else:
        tokens, parts = x.shape[0], tiling.splits
        by_token = tensor_map(rows.data_ptr(), row_bytes, Axis(tokens, row_bytes, tiling.width))
        strips = ceil_div(outputs * halves, shape.rows)
        blocks = min(blocks, strips * parts * ceil_div(tokens, tiling.width))
    out = x.new_empty(tokens * parts, outputs)
    pointers = rows, values, x_scales, w_scales, out, *(queues or NO_QUEUES)
    sizes = parts, tokens, outputs, row_bytes, tiling.width, tiling.splits
    kernels = _kernels(w_scales is not None, activation, w.shape[0] if queues else 0, x.device)
    spare = SPARE_BYTES * (shape.consumers == 1)
    kernels[shape].launch(blocks, (weights, by_token), pointers, sizes, spare_bytes=spare)
    return out


@lru_cache(maxsize=4096)
def _weights_map(
    start: int, sizes: torch.Size, itemsize: int, shape: Shape, halves: int
) -> TensorMap:
    """Deals the rows out by warp, then gate or up, then place in a thread's run, then thread."""
    outputs, row_bytes = sizes[-2] // halves, sizes[-1] * itemsize
    run = 2 * shape.slabs // halves
    warps = (sizes[:-1].numel() - outputs * (halves - 1)) // (8 * run)
    return tensor_map(
        start,
        row_bytes,
        Axis(8, run * row_bytes, 8),
        Axis(run, row_bytes, run),
        Axis(halves, outputs * row_bytes, halves),
        Axis(warps, 8 * run * row_bytes, 4 * shape.consumers),
    )
