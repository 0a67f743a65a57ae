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
        assert layout.roles is not None
        gains = self._query_gains(layout.indices)
        adapted = (layout.roles == Role.ADAPTED)[:, None].to(self.dtype)
        x = F.embedding(ids, self.embedding)
        residual = torch.zeros_like(x)
        for index, (layer, kv) in enumerate(zip(self.layers, pool, strict=True)):
            seen = attend(self._queries(x, residual, layer, layout, kv, gains), kv).flatten(1)
            if self._drafting:
                factors = self._drafting[index]
                residual.addmm_(
                    self._summed(F.linear(seen, factors.down)).mul_(adapted), factors.up.T
                )
            x = self._after_attention(seen, residual, layer, layout)
        return self.kernels.add_norm(x, residual, self.norm, self.spec.norm_eps)

    def _query_gains(self, positions: Tensor) -> Tensor | None:
        """Returns [tokens], or None if no position of this context has a gain."""
        growth = self.spec.query_growth
        if growth is None or self.spec.context_length + self.spec.block_size <= growth.every:
            return None
        gains = 1 + growth.rate * (positions // growth.every).float().log1p()
        return gains.to(self.dtype)
