"""Block-causal attention over paged KV in Triton, with nothing to plan on the host.

A program serves one tile of one KV head: neighbouring blocks of a lane, with all the query heads
of the group. So a small block's prompt still fills the matrix units, and a block that is encoded
shares its read of the context with the next block's first pass.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.attention import Replayable
from kernels.host import HostLayout
from kernels.launch import begin, ceil_div, chained, power_of_two, processors, stages_that_fit
from kernels.layout import Attend, Layout

NARROW_TILE, WIDE_TILE = 64, 128  # query rows: tokens * heads of a group
MOST_SPLITS = 16


class Tiling(NamedTuple):
    rows: int
    keys: int
    splits: int  # parts into which the context is cut, so that a small pass still fills the GPU
    warps: int
    buffers: int  # of K and V in flight
    registers: int | None = None  # at most, for a thread
    # A draft gets a tile of its own, and so sums in the order that the block it stands for would.
    # Otherwise a lane's drafts share one read of its context.
    apart: bool = False


# A small block's attention is nearly all reading, and is fastest when every program is resident at
# once: a second wave leaves the memory idle as it drains. By programs for each core, on an H100.
READING = (
    (2, Tiling(32, 128, 1, 4, 2)),
    (3, Tiling(64, 32, 1, 4, 2)),
    (8, Tiling(16, 16, 1, 2, 2, registers=128)),
    (math.inf, Tiling(32, 128, 1, 4, 1)),
)
# One order of every sum, whatever the pass: the context is never cut, and steps are of one length.
INVARIANT = Tiling(NARROW_TILE, 64, 1, 4, 2, apart=True)


@triton.jit(do_not_specialize=["blocks"])
def _attend(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    lanes: tl.tensor,
    indices: tl.tensor,
    page_table: tl.tensor,
    scale: tl.tensor,
    blocks: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,  # a power of two
    PIECES: tl.constexpr,  # programs that share a block which is wider than a tile
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
    starts: tl.tensor = None,
    ends: tl.tensor = None,
    WINDOW: tl.constexpr = 0,
    trunks: tl.tensor = None,
    forks: tl.tensor = None,
    APART: tl.constexpr = False,
) -> None:
    # The layout was written several kernels ago, so it can be read before `begin`.
    kv_head = tl.program_id(0) % KV_HEADS
    piece = tl.program_id(0) // KV_HEADS % PIECES
    first = blocks - 1 - tl.program_id(0) // (KV_HEADS * PIECES)  # the longest contexts go first
    split, splits = tl.program_id(1), tl.num_programs(1)

    # A tile starts where a lane's run does, or after a full tile. Short runs are one tile; in
    # longer ones, tiles are aligned to the pass, so that each program can tell by looking around.
    around = first + tl.arange(0, 4 * TILE_BLOCKS) - 2 * TILE_BLOCKS
    lane = tl.load(lanes + first)
    index = tl.load(indices + first)
    same = tl.load(lanes + around, (around >= 0) & (around < blocks), -1) == lane
    if APART:
        own_trunk, own_fork = tl.load(trunks + first), tl.load(forks + first)
        same &= tl.load(forks + around, same, -1) == own_fork
        index -= own_fork - own_trunk
    before = tl.sum((same & (around < first)).to(tl.int32))
    after = tl.sum((same & (around >= first)).to(tl.int32))
    short = before + after <= TILE_BLOCKS
    if (lane < 0) | ((before > 0) & (short | (first % TILE_BLOCKS != 0))):
        if first == 0:
            begin(CHAINED)  # even a pass of nothing but padding must keep the kernels in order
        return
    width = tl.where(short, after, tl.minimum(after, TILE_BLOCKS - first % TILE_BLOCKS))

    row = piece * BLOCK_M + tl.arange(0, BLOCK_M)
    token = row // GROUP
    live = token < width * BLOCK_SIZE
    horizon = (index + token // BLOCK_SIZE + 1) * BLOCK_SIZE
    dim = tl.arange(0, BLOCK_D)[None, :]
    head = ((first * BLOCK_SIZE + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    if forks is not None and not APART:
        trunk = tl.load(trunks + first + token // BLOCK_SIZE, live, 0)[:, None] * BLOCK_SIZE
        fork = tl.load(forks + first + token // BLOCK_SIZE, live, 0)[:, None] * BLOCK_SIZE
    begin(CHAINED)
    query = tl.load(q + head[:, None] * DIM + dim, live[:, None] & (dim < DIM), 0.0)

    length = (index + width) * BLOCK_SIZE
    lowest = 0
    if ends is not None:  # neither ends nor starts ever fall along a lane
        horizon = tl.load(ends + first + token, live, 0)
        length = tl.load(ends + first + width - 1)
    if WINDOW > 0:
        floor = tl.load(starts + first + token, live, 0) - WINDOW
        lowest = tl.maximum(tl.load(starts + first) - WINDOW + 1, 0) // BLOCK_N * BLOCK_N
    share = tl.cdiv(tl.cdiv(length - lowest, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(length, lowest + (split + 1) * share)
    slots = page_table + lane * table_stride
    largest = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(lowest + split * share, end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        held = position
        if APART:
            held += (
                tl.where(position < own_trunk * BLOCK_SIZE, 0, own_fork - own_trunk) * BLOCK_SIZE
            )
        slot = tl.load(slots + held // PAGE_SIZE, position < end, 0).to(tl.int64)
        offset = slot * slot_stride + (kv_head * PAGE_SIZE + held % PAGE_SIZE) * DIM
        keys = kv + offset[:, None] + dim
        stored = (position < end)[:, None] & (dim < DIM)
        key = tl.load(keys, stored, 0.0).to(query.dtype)
        value = tl.load(keys + KV_HEADS * PAGE_SIZE * DIM, stored, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(position[None, :] < horizon[:, None], scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(position[None, :] > floor[:, None], scores, -float("inf"))
        if forks is not None and not APART:
            skipped = (position[None, :] >= trunk) & (position[None, :] < fork)
            scores = tl.where(skipped, -float("inf"), scores)
        peak = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - peak[:, None])
        decay = tl.exp2(largest - peak)
        total = total * decay + tl.sum(weights, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weights.to(query.dtype), value, weighted, input_precision="ieee")
        largest = peak

    total = tl.maximum(total, 1e-30)  # a split may hold nothing that a row can see
    part = head * splits + split
    seen = weighted / total[:, None]
    tl.store(out + part[:, None] * DIM + dim, seen, live[:, None] & (dim < DIM))
    if log_sums is not None:
        tl.store(log_sums + part, largest + tl.log2(total), live)


@triton.jit(do_not_specialize=["heads"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    head = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    part = head * SPLITS + tl.arange(0, SPLITS)[None, :, None]
    dim = tl.arange(0, BLOCK_D)[None, None, :]
    log_sum = tl.load(log_sums + part, head < heads, 0.0)
    seen = tl.load(parts + part * DIM + dim, (head < heads) & (dim < DIM), 0.0)
    weight = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
    merged = tl.sum(seen * weight, 1, keep_dims=True) / tl.sum(weight, 1, keep_dims=True)
    tl.store(out + head * DIM + dim, merged, (head < heads) & (dim < DIM))


def choose_tiling(blocks: int, block_rows: int, kv_heads: int, wide: bool, cores: int) -> Tiling:
    """Chooses tile sizes: wide for prompts, or the narrowest that Hopper's matrix units take."""
    # A request or two are mostly latency: one wave of programs, each with few but long steps.
    if not wide and (few := blocks * ceil_div(block_rows, 32) * kv_heads) <= cores // 4:
        return Tiling(32, 128, 8 if few <= cores // 8 else 4, 4, 2)
    if wide:
        programs = ceil_div(blocks * block_rows, WIDE_TILE) * kv_heads
    else:
        programs = blocks * ceil_div(block_rows, NARROW_TILE) * kv_heads
    splits = min(MOST_SPLITS, max(1, power_of_two((2 - wide) * cores // programs + 1) // 2))
    if wide:
        return Tiling(WIDE_TILE, 64, splits, 8, 3)
    if splits == 1 and block_rows <= NARROW_TILE // 4:
        return next(tiling for most, tiling in READING if programs <= most * cores)
    return Tiling(NARROW_TILE, 32 if splits > 1 else 64, splits, 4, 2)


def choose_token_tiling(q: Tensor, kv_heads: int, wide: bool, cores: int) -> Tiling:
    """As `choose_tiling`, for a layout of single tokens. A long head leaves room for few keys."""
    tokens, heads, dim = q.shape
    tiles = ceil_div(tokens * heads // kv_heads, NARROW_TILE)
    tiling = choose_tiling(tiles, NARROW_TILE, kv_heads, wide and dim <= 128, cores)
    return tiling if dim <= 128 else tiling._replace(keys=32, warps=8)


def attend(
    q: Tensor,
    kv: Tensor,
    layout: Layout,
    tiling: Tiling,
    window: int = 0,
    scale: float | None = None,
) -> Tensor:
    tokens, heads, dim = q.shape
    _, _, kv_heads, page_size, _ = kv.shape
    blocks, block_rows = len(layout.lanes), layout.block_size * heads // kv_heads
    pieces, padded_dim = ceil_div(block_rows, tiling.rows), power_of_two(dim, 16)
    out = parts = torch.empty_like(q)
    log_sums = None
    if tiling.splits > 1:
        parts = q.new_empty(tokens, heads, tiling.splits, dim, dtype=torch.float32)
        log_sums = q.new_empty(tokens, heads, tiling.splits, dtype=torch.float32)
    row_bytes = padded_dim * q.element_size()
    held = 2 * tiling.rows * row_bytes
    buffers = stages_that_fit(tiling.buffers, 2 * tiling.keys * row_bytes, q.device, held)
    _attend[(blocks * pieces * kv_heads, tiling.splits)](
        q,
        kv,
        parts,
        log_sums,
        layout.lanes,
        layout.indices,
        layout.page_table,
        (scale or dim**-0.5) * math.log2(math.e),
        blocks,
        layout.page_table.stride(0),
        kv.stride(0),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        BLOCK_SIZE=layout.block_size,
        PAGE_SIZE=page_size,
        TILE_BLOCKS=max(1, power_of_two(tiling.rows // block_rows + 1) // 2),
        PIECES=pieces,
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.keys,
        BLOCK_D=padded_dim,
        starts=layout.starts,
        ends=layout.ends,
        WINDOW=window,
        trunks=layout.trunks,
        forks=layout.forks,
        APART=tiling.apart and layout.forks is not None,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        num_stages=2 * buffers + 1,  # the slots are fetched as far ahead of K and V again
        **chained(q.device),
    )
    if log_sums is not None:
        # A model with short heads has small products, which start early on any core left free.
        together = (64 if dim <= 64 else 16) // tiling.splits
        _merge[(ceil_div(tokens * heads, together),)](
            parts,
            log_sums,
            out,
            tokens * heads,
            tiling.splits,
            dim,
            together,
            padded_dim,
            **chained(q.device),
        )
    return out


@dataclass(frozen=True)
class Planned:
    layout: Layout
    wide: bool
    invariant: bool

    def update(self, host: HostLayout) -> None:
        """Does nothing, since the kernel reads the layout on the device."""

    def __call__(
        self, q: Tensor, kv: Tensor, window: int = 0, scale: float | None = None
    ) -> Tensor:
        if self.invariant:
            return attend(q, kv, self.layout, INVARIANT)
        blocks, kv_heads = len(self.layout.lanes), kv.shape[2]
        if self.layout.ends is not None:
            tiling = choose_token_tiling(q, kv_heads, self.wide, processors(q.device))
            return attend(q, kv, self.layout, tiling, window, scale)
        block_rows = self.layout.block_size * q.shape[1] // kv_heads
        tiling = choose_tiling(blocks, block_rows, kv_heads, self.wide, processors(q.device))
        return attend(q, kv, self.layout, tiling)


@dataclass(frozen=True)
class TritonAttention:
    wide: bool
    invariant: bool = False

    def plan(self, layout: Layout, host: HostLayout) -> Attend:
        return Planned(layout, self.wide, self.invariant)

    def replayable(self, layout: Layout) -> Replayable:
        return Planned(layout, self.wide, self.invariant)
