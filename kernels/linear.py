"""Matrix products and their FP8 form, in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 1e-12
GROUP = 128
WORTH_PACKING = 1 << 18  # weights in a matrix


@dataclass(frozen=True)
class Quantized:
    """An FP8 matrix with float32 scales: one for each row, or for each GROUP columns of a row."""

    values: Tensor
    scales: Tensor  # [..., rows] or [..., rows, groups]

    @property
    def grouped(self) -> bool:
        return self.scales.ndim == self.values.ndim

    def multiplied_out(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.values.to(dtype)
        if not self.grouped:
            return values.mul_(self.scales[..., None])
        if (columns := values.shape[-1]) % GROUP:
            return values.mul_(self.scales.repeat_interleave(GROUP, -1)[..., :columns])
        return values.unflatten(-1, (-1, GROUP)).mul_(self.scales[..., None]).flatten(-2)

    def __getitem__(self, index: int) -> "Quantized":
        return Quantized(self.values[index], self.scales[index])

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes


class Rounded(NamedTuple):
    """Tokens that the kernel which made them has quantised as well."""

    exact: Tensor  # with no columns, if no product will read it
    fp8: Quantized


Weight = Tensor | Quantized
Rows = Tensor | Rounded


def is_fp8(weight: Weight) -> bool:
    return isinstance(weight, Quantized)


def reads_only_fp8(weight: Weight, dtype: torch.dtype) -> bool:
    """Says whether a tuned product always uses the FP8 matrix units. Others may go to torch."""
    by_row = isinstance(weight, Quantized) and not weight.grouped
    return by_row and dtype == torch.bfloat16 and not any(size % 32 for size in weight.shape)


def exact(x: Rows) -> Tensor:
    return x.exact if isinstance(x, Rounded) else x


def quantize(x: Tensor) -> Quantized:
    scales = (x.abs().amax(-1).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    return Quantized((x / scales[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales)


def pack(weight: Tensor) -> Tensor:
    """Converts a float32 CPU matrix to oneDNN's layout, which BLAS would rebuild on every call.

    For a few tokens the product is then two or three times as fast. Only `linear` can read it.
    """
    suitable = weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2
    if suitable and weight.numel() >= WORTH_PACKING and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    return weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Multiplies [tokens, in] by [out, in]. With an FP8 weight, x is quantised token by token."""
    if isinstance(weight, Quantized):
        rows = quantize(x)
        if weight.grouped:
            out = F.linear(rows.multiplied_out(), weight.multiplied_out()).to(x.dtype)
        else:
            product = F.linear(rows.values.float(), weight.values.float())
            out = (product * rows.scales[:, None] * weight.scales).to(x.dtype)
    elif weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        return F.linear(x, weight, bias)
    return out if bias is None else out + bias


def gated_linear(x: Tensor, gate_up: Weight, gelu: bool = False) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up
