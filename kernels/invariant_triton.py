"""Tuned matrix products whose result for a token does not depend on how many tokens there are.

cuBLAS chooses how to cut a sum by the number of tokens, so every product here uses our kernel. The
matrix units add along the depth in one order whatever a tile's size, so only the cuts are fixed.
"""

from functools import partial

import torch
from torch import Tensor

from kernels import linear as reference
from kernels.invariant import by_tiles
from kernels.launch import ceil_div, processors
from kernels.linear import Quantized, Rows, Weight, exact
from kernels.linear_triton import FEW_TOKENS, Tiling, choose_tiling, product

LONGEST_STEP = 512  # of any tiling, in columns; a cut must not fall inside a step


def _product(
    given: Rows, w: Weight, gated: bool = False, splittable: bool = False, gelu: bool = False
) -> Tensor:
    x = exact(given)
    tokens, (rows, depth), cores = len(x), w.shape, processors(x.device)
    if depth % 32:
        plain = partial(reference.gated_linear, gelu=gelu) if gated else reference.linear
        return by_tiles(plain)(x, w)[:, None]
    outputs = rows // (1 + gated)
    tiling = choose_tiling(tokens, outputs, gated, splittable, cores)
    splits = min(tiling.splits, max(1, (depth & -depth) // LONGEST_STEP))
    if tokens > FEW_TOKENS:
        programs = ceil_div(tokens, 128) * ceil_div(outputs, 128) * splits
        light = not gated and not isinstance(w, Quantized) and x.dtype != torch.float32
        if 3 * programs < 2 * cores:
            tiling = Tiling(64, 128, splits, 5, 0, 128)
        else:
            tiling = Tiling(
                128, 128, splits, 4, 0, 256 if light and programs > 3 * cores else 128, 8
            )
    return product(given, w, gated, tiling._replace(splits=splits), gelu)


def linear(x: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
    out = _product(x, weight)[:, 0]
    return out if bias is None else out.add_(bias)


def partial_linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    return _product(x, weight, splittable=True) if bias is None else linear(x, weight, bias)


def gated_linear(x: Rows, gate_up: Weight, gelu: bool = False) -> Tensor:
    return _product(x, gate_up, gated=True, gelu=gelu)[:, 0]
