"""RMS norm and the residual stream, in plain torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.linear import Weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *readers: Weight) -> Tensor:
    """Adds x to the residual in place and returns its norm.

    x is [tokens, hidden], or [tokens, parts, hidden] with the parts still to be summed. `readers`
    are the matrices that will multiply it. A tuned kernel writes it in the forms that they need.
    """
    residual += _summed(x)
    return rms_norm(residual, weight, eps)


def sandwich_norm(
    branches: Sequence[Tensor],
    gains: Tensor,
    residual: Tensor,
    weights: Tensor,
    eps: float,
    scales: Tensor | None = None,
) -> Tensor:
    """Adds a branch's norm to the residual in place, and returns its norm under each of `weights`.

    Each branch is like `add_norm`'s x, and has a row of `gains`. The norms of two are added, and
    normalised again under a third row. `scales` [tokens] multiplies the new residual.
    """

    def normed(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    first, *second = (normed(_summed(x), gain) for x, gain in zip(branches, gains, strict=False))
    residual += normed(first + second[0], gains[2]) if second else first
    if scales is not None:
        residual *= scales[:, None]
    return torch.stack([normed(residual, weight) for weight in weights])


def _summed(x: Tensor) -> Tensor:
    return x.sum(1) if x.ndim == 3 else x
