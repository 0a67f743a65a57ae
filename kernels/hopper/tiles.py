"""Lists the tiles of attention.cu on the device, once for all the layers of a pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import power_of_two
from kernels.layout import Layout


class Tiles(NamedTuple):
    counters: Tensor  # all at 0
    number: Tensor  # [1]
    table: Tensor  # [number or more, 4], as attention.cu describes it


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["tokens"])
def _list_tiles(
    lanes: tl.tensor,
    indices: tl.tensor,
    ends: tl.tensor,
    counters: tl.tensor,
    number: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    COUNTERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Cuts each lane's tokens into tiles. The last token of a tile writes its row."""
    listed, run_start = 0, 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        lane = tl.load(lanes + token // BLOCK_SIZE, token < tokens, -1)
        before = tl.load(lanes + (token - 1) // BLOCK_SIZE, (token > 0) & (token < tokens), -1)
        after = tl.load(lanes + (token + 1) // BLOCK_SIZE, token + 1 < tokens, -1)
        starts = tl.associative_scan(tl.where(lane != before, token, run_start), 0, _larger)
        count = (token - starts) % TILE + 1
        last = (lane >= 0) & ((count == TILE) | (lane != after))
        if ends is None:
            length = (tl.load(indices + token // BLOCK_SIZE, last) + 1) * BLOCK_SIZE
        else:
            length = tl.load(ends + token, last)
        row = table + 4 * (listed + tl.cumsum(last.to(tl.int32), 0) - 1)
        tl.store(row, token - count + 1, last)
        tl.store(row + 1, count, last)
        tl.store(row + 2, lane, last)
        tl.store(row + 3, length, last)
        listed += tl.sum(last.to(tl.int32))
        run_start = tl.max(starts)
    tl.store(number, listed)
    tl.store(counters + tl.arange(0, COUNTERS), 0)


def list_tiles(layout: Layout, tile_tokens: int, counters: int) -> Tiles:
    tokens = len(layout.lanes) * layout.block_size
    counters = power_of_two(counters)
    tiles = Tiles(*(layout.lanes.new_empty(size) for size in ((counters,), (1,), (tokens, 4))))
    given, sizes = (layout.lanes, layout.indices, layout.ends), (layout.block_size, tile_tokens)
    _list_tiles[(1,)](*given, *tiles, tokens, *sizes, counters, BLOCK=1024, num_warps=16)
    return tiles
