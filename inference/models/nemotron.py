"""Nemotron's network: Llama's layers, a query that grows with its position, and a draft adapter."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.models.decoder import Decoder
from inference.models.spec import ModelSpec
from inference.models.weights import WeightReader
from kernels.host import Role
from kernels.layout import Attend, Layout
from kernels.linear import is_fp8
from kernels.suite import Kernels


@dataclass
class _LowRank:
    down: Tensor  # [rank, n d]
    up: Tensor  # [H, rank], with the adapter's scale


class Nemotron(Decoder):
    def __init__(self, spec: ModelSpec, reader: WeightReader, kernels: Kernels, fp8: bool) -> None:
        super().__init__(spec, reader, kernels, fp8)
        # Drafts share their pass with rows that must not have the adapter, so it is never merged.
        self._drafting = [_LowRank(*factors) for factors in reader.draft_factors()]

    def forward(self, ids: Tensor, layout: Layout, attend: Attend, pool: list[Tensor]) -> Tensor:
        kernels, eps = self.kernels, self.spec.norm_eps
        assert layout.roles is not None
        gains = self._query_gains(layout.indices)
        adapted = (layout.roles == Role.ADAPTED)[:, None].to(self.dtype)
        x = F.embedding(ids, self.embedding)
        residual = torch.zeros_like(x)
        for index, (layer, kv) in enumerate(zip(self.layers, pool, strict=True)):
            x = kernels.add_norm(x, residual, layer.input_norm, eps, is_fp8(layer.qkv))
            qkv = kernels.linear(x, layer.qkv, layer.qkv_bias)
            q = kernels.rope_store(qkv, None, eps, self._rotation, layout, kv, query_gains=gains)
            seen = attend(q, kv).flatten(1)
            if self._drafting:
                factors = self._drafting[index]
                residual.addmm_(
                    self._summed(F.linear(seen, factors.down)).mul_(adapted), factors.up.T
                )
            x = kernels.partial_linear(seen, layer.out, layer.out_bias)
            x = kernels.add_norm(
                self._summed(x), residual, layer.post_norm, eps, is_fp8(layer.mlp.gate_up)
            )
            x = kernels.partial_linear(kernels.gated_linear(x, layer.mlp.gate_up), layer.mlp.down)
            x = self._summed(x)
        return kernels.add_norm(x, residual, self.norm, eps)

    def _query_gains(self, positions: Tensor) -> Tensor | None:
        """Returns [tokens], or None if no position of this context has a gain."""
        growth = self.spec.query_growth
        if growth is None or self.spec.context_length + self.spec.block_size <= growth.every:
            return None
        gains = 1 + growth.rate * (positions // growth.every).float().log1p()
        return gains.to(self.dtype)
