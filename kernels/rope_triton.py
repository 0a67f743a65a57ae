"""QK-norm, rotary positions and the write of K and V (quantised, if the pool is) in one kernel."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, ceil_div, chained, power_of_two
from kernels.layout import Layout
from kernels.linear import FP8_MAX
from kernels.rope import Rotation, Values

HEADS_PER_PROGRAM = 8
LIMIT = tl.constexpr(FP8_MAX)


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    query_gains: tl.tensor,
    table: tl.tensor,
    lanes: tl.tensor,
    indices: tl.tensor,
    trunks: tl.tensor,
    forks: tl.tensor,
    page_table: tl.tensor,
    q_out: tl.tensor,
    kv: tl.tensor,
    eps: tl.tensor,
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,  # this many neighbouring dims always have neighbouring partners
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NORMED_VALUES: tl.constexpr,
    ABSENT: tl.constexpr,  # V's heads, if they are taken from K's
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    lane = tl.load(lanes + token // BLOCK_SIZE)
    position = tl.load(indices + token // BLOCK_SIZE) * BLOCK_SIZE + token % BLOCK_SIZE
    slot = tl.load(page_table + lane * table_stride + position // PAGE_SIZE, lane >= 0, 0)
    place = position
    if forks is not None:
        block = token // BLOCK_SIZE
        place -= (tl.load(forks + block) - tl.load(trunks + block)) * BLOCK_SIZE

    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dim = tl.arange(0, BLOCK_D)
    partner = tl.where(dim < HALF, dim + HALF, tl.where(dim < 2 * HALF, dim - HALF, dim))
    partner = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN)
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < DIM)[None, :]
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS - ABSENT) + head - is_v * ABSENT) * DIM
    angle = table + place * 2 * HALF + tl.max_contiguous(tl.multiple_of(dim % HALF, RUN), RUN)
    cos = tl.load(angle, dim < 2 * HALF, 1.0)
    sin = tl.load(angle + HALF, dim < 2 * HALF, 0.0)
    begin(CHAINED)
    raw = tl.load(source + dim[None, :], inside, 0.0).to(tl.float32)
    x, other = raw, tl.load(source + partner[None, :], inside, 0.0).to(tl.float32)

    if q_norm is not None:
        inverse = tl.rsqrt(tl.sum(raw * raw, 1, keep_dims=True) / DIM + eps)
        x *= inverse * _gain(q_norm, k_norm, is_q, dim, dim < DIM)
        other *= inverse * _gain(q_norm, k_norm, is_q, partner, dim < DIM)
        if NORMED_VALUES:
            raw *= inverse
    x = tl.where(is_v, raw, x * cos[None, :] + other * tl.where(dim < HALF, -sin, sin)[None, :])

    q = x if query_gains is None else x * tl.load(query_gains + token).to(tl.float32)
    tl.store(q_out + (token * HEADS + head) * DIM + dim[None, :], q, inside & is_q)
    if kv.dtype.element_ty == tl.float8e4nv:
        x = tl.clamp(x, -LIMIT, LIMIT)
    row = (head - HEADS) * PAGE_SIZE + position % PAGE_SIZE  # V's heads follow K's, as in qkv
    target = kv + slot.to(tl.int64) * slot_stride + row * DIM + dim[None, :]
    tl.store(target, x.to(kv.dtype.element_ty), inside & (head >= HEADS) & (lane >= 0))


@triton.jit
def _gain(
    q_norm: tl.tensor, k_norm: tl.tensor, is_q: tl.tensor, dim: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    q_gain, k_gain = tl.load(q_norm + dim, inside, 0.0), tl.load(k_norm + dim, inside, 0.0)
    return tl.where(is_q, q_gain[None, :], k_gain[None, :]).to(tl.float32)


def rope_store(
    qkv: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotation: Rotation,
    layout: Layout,
    kv: Tensor,
    values: Values = Values.AS_GIVEN,
    query_gains: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page_size, dim = kv.shape
    assert norms or values == Values.AS_GIVEN
    absent = kv_heads * (values == Values.NORMED_KEYS)
    all_heads, half = qkv.shape[1] // dim + absent, rotation.dims // 2
    q = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, dim)
    _rope_store[(len(qkv), ceil_div(all_heads, HEADS_PER_PROGRAM))](
        qkv,
        *(norms or (None, None)),
        query_gains,
        rotation.table,
        layout.lanes,
        layout.indices,
        layout.trunks,
        layout.forks,
        layout.page_table,
        q,
        kv,
        eps,
        layout.page_table.stride(0),
        kv.stride(0),
        HEADS=q.shape[1],
        KV_HEADS=kv_heads,
        DIM=dim,
        HALF=half,
        RUN=math.gcd(half, 8),
        BLOCK_SIZE=layout.block_size,
        PAGE_SIZE=page_size,
        BLOCK_H=HEADS_PER_PROGRAM,
        BLOCK_D=power_of_two(dim),
        NORMED_VALUES=values != Values.AS_GIVEN,
        ABSENT=absent,
        num_warps=2 * ceil_div(dim, 128),
        **chained(qkv.device),
    )
    return q
