"""The sum over experts, the residual add and RMS norm in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels.launch import begin, chained, power_of_two


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    gain = tl.load(weight + columns, inside).to(tl.float32)
    total = tl.load(residual + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + (token * PARTS + part) * HIDDEN + columns, inside, 0.0).to(tl.float32)
    tl.store(residual + token * HIDDEN + columns, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total) / HIDDEN + eps)
    tl.store(out + token * HIDDEN + columns, normed * gain, inside)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, hidden = residual.shape
    out = torch.empty_like(residual)
    parts = x.shape[1] if x.ndim == 3 else 1
    block = power_of_two(hidden)
    warps = min(8, max(1, block // 256))
    _add_norm[(tokens,)](
        x, residual, weight, out, eps, parts, hidden, block, num_warps=warps, **chained(x.device)
    )
    return out
