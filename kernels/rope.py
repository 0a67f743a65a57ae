"""QK-norm, rotary positions and the write of K and V to their pages, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.layout import Layout
from kernels.linear import FP8, FP8_MAX
from kernels.norm import rms_norm


@dataclass(frozen=True)
class Rotation:
    """A RoPE table. Dims j and j + dims / 2 rotate together; those from `dims` on do not."""

    dims: int
    table: Tensor  # [position, cos or sin, dims / 2], float32


class Values(IntEnum):
    """How V comes from a row of qkv."""

    AS_GIVEN = 0
    NORMED = 1  # with no gain
    NORMED_KEYS = 2  # the same, from K before its own norm; the row has no V


def make_rotation(
    dims: int,
    theta: float,
    positions: int,
    device: torch.device,
    speeds: Sequence[float] = (),
    gain: float = 1.0,
) -> Rotation:
    """`speeds` multiply the pairs' frequencies, and `gain` their cosines and sines."""
    frequencies = 1.0 / theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
    if speeds:
        frequencies *= torch.tensor(speeds)
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies
    return Rotation(dims, torch.stack([angles.cos(), angles.sin()], 1).mul_(gain).to(device))


def rope_store(
    qkv: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    rotation: Rotation,
    layout: Layout,
    kv: Tensor,
    values: Values = Values.AS_GIVEN,
    query_gains: Tensor | None = None,  # [tokens]
) -> Tensor:
    """Stores K and V of qkv [tokens, all heads * dim] and returns q [tokens, heads, dim]."""
    _, _, kv_heads, page_size, dim = kv.shape
    heads = qkv.view(len(qkv), -1, dim)
    if values == Values.NORMED_KEYS:
        heads = torch.cat([heads, heads[:, -kv_heads:]], 1)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if values != Values.AS_GIVEN:
        v = F.rms_norm(v, (dim,), None, eps)
    if norms is not None:
        q, k = rms_norm(q, norms[0], eps), rms_norm(k, norms[1], eps)

    offsets = torch.arange(layout.block_size, device=qkv.device)
    positions = (layout.indices[:, None] * layout.block_size + offsets).flatten()
    places = positions
    if layout.trunks is not None and layout.forks is not None:
        skipped = (layout.forks - layout.trunks) * layout.block_size
        places = positions - skipped.repeat_interleave(layout.block_size)
    cos, sin = rotation.table[places].split(1, 1)
    half = rotation.dims // 2
    first, second, rest = torch.cat([q, k], 1).float().split([half, half, dim - 2 * half], -1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    q, k = turned.to(qkv.dtype).split([q.shape[1], kv_heads], 1)

    new = torch.stack([k, v], 1)
    if kv.dtype == FP8:
        new, kv = new.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8), kv.view(torch.uint8)
    lanes = layout.lanes.repeat_interleave(layout.block_size)
    kv[layout.page_table[lanes, positions // page_size], :, :, positions % page_size] = new
    return q if query_gains is None else q * query_gains[:, None, None]
