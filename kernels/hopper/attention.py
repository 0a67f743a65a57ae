"""Launches attention.cu, for the passes and the layers that suit it."""

import math
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from kernels import attention_triton
from kernels.attention import Replayable
from kernels.hopper import wgmma
from kernels.hopper.runtime import ROW_BYTES, Axis, Code, Kernel, build, tensor_map
from kernels.hopper.tiles import Tiles, list_tiles
from kernels.host import HostLayout
from kernels.launch import ceil_div, processors
from kernels.layout import Attend, Layout
from kernels.linear import FP8

PROBLEM = "13P7if"  # the layout of its struct
WARPS = 8  # that attend, in a block
PIECE = 32  # keys that are fetched together, from one page
KEYS = {64: 128, 128: 128, 256: 64, 512: 32}  # in a step, by the size of a head
MOST_SUMMED = 256  # dims of a value that one warp sums
# In a smaller pass, Triton's kernel ends sooner. The tiles are counted once for each KV head,
# and again for each further 128 dims of a head.
LEAST_TOKENS, LEAST_TILES = 40, 64


def suits(kv: Tensor) -> bool:
    """Says whether the kernel can read a layer's KV."""
    page_size, dim = kv.shape[3:]
    return dim in KEYS and page_size % PIECE == 0 and (dim <= MOST_SUMMED or kv.dtype != FP8)


def tile_rows(dim: int) -> int:
    """Returns the queries in a tile: its tokens times the heads of a group."""
    return 128 if dim <= MOST_SUMMED else 64


def compiled(fp8: bool, dim: int, group: int) -> Code:
    constants = {"FP8": fp8, "DIM": dim, "GROUP": group, "KEYS": KEYS[dim]}
    operands = "f16" if fp8 else "bf16"
    header = wgmma.from_shared([KEYS[dim]], operands)
    header += wgmma.from_registers(min(dim, MOST_SUMMED), operands)
    return build("attention.cu", "hopper_attend", PROBLEM, constants, header)


@cache
def _kernel(fp8: bool, dim: int, group: int, device: torch.device) -> Kernel:
    return Kernel(compiled(fp8, dim, group), 32 * (4 + WARPS), device)


def attend(
    q: Tensor,
    kv: Tensor,
    layout: Layout,
    listed: dict[int, Tiles],
    wide: bool,
    window: int = 0,
    scale: float | None = None,
) -> Tensor:
    """`listed` keeps the pass's tiles, by their tokens, for its later layers."""
    (tokens, heads, dim), (slots, _, kv_heads, page_size, _) = q.shape, kv.shape
    group, fp8, slot_bytes = heads // kv_heads, kv.dtype == FP8, kv.stride(0) * kv.element_size()
    tile_tokens, head_bytes = tile_rows(dim) // group, 2 * dim
    cores = processors(q.device)
    # The kernel reads the list before `begin`, so it must not be chained to what writes that.
    if not (chained := tile_tokens in listed):
        # One counter shares the tiles out, and each warp has one for its merges.
        listed[tile_tokens] = list_tiles(layout, tile_tokens, 1 + cores * WARPS)
    tiles, out = listed[tile_tokens], torch.empty_like(q)
    by_head, by_token = (
        Axis(heads, head_bytes, group),
        Axis(tokens, heads * head_bytes, tile_tokens),
    )
    queries = pages = tensor_map(q.data_ptr(), head_bytes, by_head, by_token)
    if not fp8:
        panels = head_bytes // ROW_BYTES
        pages = tensor_map(
            kv.data_ptr(),
            ROW_BYTES,
            Axis(8, head_bytes, 8),
            Axis(panels, ROW_BYTES, panels),
            Axis(2 * kv_heads * page_size // 8, 8 * head_bytes, PIECE // 8),
            Axis(slots, slot_bytes, 1),
        )
    partials = q.new_empty(cores, WARPS, min(dim, MOST_SUMMED) // 2 + 4, 32, dtype=torch.float32)
    shared = partials, tiles.counters, tiles.counters[1:], tiles.number
    pointers = kv, out, *shared, layout.page_table, tiles.table
    sights = layout.indices, layout.starts, layout.ends, layout.trunks, layout.forks
    sizes = layout.block_size, page_size, kv_heads, layout.page_table.stride(0), slot_bytes, window
    numbers = *sizes, not wide, (scale or dim**-0.5) * math.log2(math.e)
    kernel = _kernel(fp8, dim, group, q.device)
    kernel.launch(cores, (queries, pages), (*pointers, *sights), numbers, chained)
    return out


@dataclass(frozen=True)
class _Planned:
    layout: Layout
    owner: "HopperAttention"
    listed: dict[int, Tiles] = field(default_factory=dict)

    def update(self, host: HostLayout) -> None:
        self.listed.clear()

    def __call__(
        self, q: Tensor, kv: Tensor, window: int = 0, scale: float | None = None
    ) -> Tensor:
        (tokens, heads, dim), kv_heads, wide = q.shape, kv.shape[2], self.owner.wide
        tile_tokens = min(self.owner.block_size, tile_rows(dim) * kv_heads // heads)
        tiles = ceil_div(tokens, tile_tokens) * kv_heads * ceil_div(dim, 128)
        if suits(kv) and tokens >= LEAST_TOKENS and tiles >= LEAST_TILES:
            return attend(q, kv, self.layout, self.listed, wide, window, scale)
        return attention_triton.Planned(self.layout, wide, invariant=False)(q, kv, window, scale)


@dataclass(frozen=True)
class HopperAttention:
    """Leaves small passes, and layers that the kernel cannot read, to Triton."""

    wide: bool  # for prompts
    block_size: int  # of the model, even if its layout has single tokens

    def plan(self, layout: Layout, host: HostLayout) -> Attend:
        return _Planned(layout, self)

    def replayable(self, layout: Layout) -> Replayable:
        return _Planned(layout, self)
