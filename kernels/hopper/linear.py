"""Dense matrix products on Hopper: chooses the tiles of product.cu.

The matrix units add along the depth in one order whatever a tile's size. So with `invariant`, only
the cuts of the sum need to be fixed.
"""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

from torch import Tensor

from kernels import invariant_triton, linear_triton
from kernels.hopper.product import DENSE_SHAPES, Activation, Tiling, product, suits
from kernels.hopper.runtime import ROW_BYTES
from kernels.launch import ceil_div, processors
from kernels.linear import Rows, Weight, exact, is_fp8

NARROW, *WIDE = DENSE_SHAPES
SPLITS, INVARIANT_SPLITS = (1, 2, 4), 2
# With only a round or two of long tiles and no activation to fuse, cuBLAS is a little faster. Where
# the sum may be split, that begins later.
CUBLAS_DEPTH, CUBLAS_TOKENS, CUBLAS_TOKENS_IF_SPLIT = 4096, range(129, 1025), range(257, 1025)


@lru_cache(maxsize=4096)
def choose_tiling(
    tokens: int, rows: int, steps: int, splits: tuple[int, ...], cores: int
) -> Tiling:
    """Chooses among `splits`, for a matrix whose rows are `steps` swizzled rows long."""
    if tokens <= NARROW.widest:  # all that counts is that every core reads weights
        strips = ceil_div(rows, NARROW.rows)
        most = max((count for count in splits if count * strips <= cores), default=splits[0])
        return Tiling(NARROW, ceil_div(tokens, 8) * 8, most)

    def microseconds(tiling: Tiling) -> float:
        """Fitted on an H100, whose clock falls as more of its cores are busy."""
        height, width = tiling.shape.rows, tiling.width
        tiles = ceil_div(rows, height) * ceil_div(tokens, width) * tiling.splits
        rounds = ceil_div(tiles, cores)
        multiplying = height * width / 56e3 * (0.4 + 0.6 * tiles / rounds / cores)
        fetching, storing = (height + width) / 1600, height * width / 21e3
        summing = tiling.splits * tokens * rows / 25e5
        return rounds * (steps / tiling.splits * (multiplying + fetching) + storing) + summing

    options = (
        Tiling(shape, ceil_div(tokens, 8 * (ceil_div(tokens, shape.widest) + more)) * 8, count)
        for shape in WIDE
        for more in range(8)
        for count in splits
    )
    return min(options, key=microseconds)


@dataclass(frozen=True)
class Products:
    """As the functions of linear_triton.py, to which it leaves what the kernel cannot do."""

    invariant: bool

    def linear(self, x: Rows, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not self._takes(x, weight, bias, CUBLAS_TOKENS):
            return self._others.linear(x, weight, bias)
        return self._product(x, weight, Activation.NONE, (1,))[:, 0]

    def partial_linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if not self._takes(x, weight, bias, CUBLAS_TOKENS_IF_SPLIT):
            return self._others.partial_linear(x, weight, bias)
        splits = (INVARIANT_SPLITS,) if self.invariant else SPLITS
        return self._product(x, weight, Activation.NONE, splits)

    def gated_linear(self, x: Rows, gate_up: Weight, gelu: bool = False) -> Tensor:
        if not suits(gate_up):
            return self._others.gated_linear(x, gate_up, gelu)
        return self._product(x, gate_up, Activation.GELU if gelu else Activation.SILU, (1,))[:, 0]

    def _takes(self, x: Rows, weight: Weight, bias: Tensor | None, slower_at: range) -> bool:
        slower = len(exact(x)) in slower_at and weight.shape[1] >= CUBLAS_DEPTH
        return bias is None and suits(weight) and (not slower or self.invariant or is_fp8(weight))

    @property
    def _others(self) -> ModuleType:
        return invariant_triton if self.invariant else linear_triton

    def _product(
        self, x: Rows, w: Weight, activation: Activation, splits: tuple[int, ...]
    ) -> Tensor:
        (rows, depth), tokens = w.shape, len(exact(x))
        steps = ceil_div(depth * (1 if is_fp8(w) else 2), ROW_BYTES)
        splits = tuple(count for count in splits if steps % count == 0) or (1,)
        tiling = choose_tiling(tokens, rows, steps, splits, processors(exact(x).device))
        return product(x, w, activation, tiling).view(tokens, tiling.splits, -1)
