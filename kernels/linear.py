"""Matrix products and their FP8 form, in plain torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-12
FEW_ROWS = 64


@dataclass(frozen=True)
class Quantized:
    """`values * scales[..., None]`, with one float32 scale for each row."""

    values: Tensor
    scales: Tensor

    def __getitem__(self, index: int) -> "Quantized":
        return Quantized(self.values[index], self.scales[index])

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes


Weight = Tensor | Quantized


def quantize(x: Tensor) -> Quantized:
    scales = (x.abs().amax(-1).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return Quantized((x / scales[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """[tokens, in] by [out, in]. Against an FP8 weight, x is quantised too, token by token."""
    if isinstance(weight, Quantized):
        rows = quantize(x)
        product = F.linear(rows.values.float(), weight.values.float())
        out = (product * rows.scales[:, None] * weight.scales).to(x.dtype)
    elif x.is_cpu and len(x) <= FEW_ROWS:
        # BLAS repacks its right operand on every call, so keep the big one on the left.
        out = (weight @ x.T).T.contiguous()
    else:
        return F.linear(x, weight, bias)
    return out if bias is None else out + bias


def gated_linear(x: Tensor, gate_up: Weight) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, -1)
    return F.silu(gate) * up
