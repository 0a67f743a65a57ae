"""RMS norm and the residual stream, in plain torch."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds x to the residual in place and returns its norm.

    x is [tokens, hidden], or [tokens, parts, hidden] with the parts still to be summed.
    """
    residual += x.sum(1) if x.ndim == 3 else x
    return rms_norm(residual, weight, eps)
