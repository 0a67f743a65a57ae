"""The network of most families: one pre-norm transformer, configured by a ModelSpec."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.models.network import Network
from inference.models.spec import ModelSpec
from inference.models.weights import Experts, Layer, WeightReader
from kernels.experts import Mixture
from kernels.layout import Attend, Layout
from kernels.suite import Kernels


class Decoder(Network):
    def __init__(self, spec: ModelSpec, reader: WeightReader, kernels: Kernels, fp8: bool) -> None:
        super().__init__(spec, kernels, reader.embedding())
        self.layers = [self._prepare(reader.layer(index), fp8) for index in range(spec.layers)]
        self.norm = reader.norm()
        head = reader.head()  # a tied one stays as it is, since FP8 would be a second copy
        self.head = kernels.pack(self.embedding) if head is None else self._prepared(head, fp8)
        self._rotation = self._rotate_by(spec.attention[0].rope)

    def forward(self, ids: Tensor, layout: Layout, attend: Attend, pool: list[Tensor]) -> Tensor:
        x = F.embedding(ids, self.embedding)
        residual = torch.zeros_like(x)
        *earlier, last = self.layers
        for layer, kv in zip(earlier, pool, strict=False):
            seen = attend(self._queries(x, residual, layer, layout, kv), kv)
            x = self._after_attention(seen, residual, layer, layout)
        seen = attend(self._queries(x, residual, last, layout, pool[-1]), pool[-1])

        def finish(seen: Tensor, residual: Tensor) -> Tensor:
            x = self._after_attention(seen, residual, last, layout)
            return self.kernels.add_norm(x, residual, self.norm, self.spec.norm_eps)

        if (read := layout.read) is None:
            return finish(seen, residual)
        # All KV has been written, so only the rows that are read go on.
        residual[read] = finish(seen.index_select(0, read), residual.index_select(0, read))
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head)

    def mixtures(self) -> list[Mixture]:
        return [self._mixture(layer.mlp) for layer in self.layers if isinstance(layer.mlp, Experts)]

    def _queries(
        self,
        x: Tensor,
        residual: Tensor,
        layer: Layer,
        layout: Layout,
        kv: Tensor,
        gains: Tensor | None = None,
    ) -> Tensor:
        """Adds the previous layer's result to the residual, stores K and V, and returns Q."""
        kernels, eps = self.kernels, self.spec.norm_eps
        normed = kernels.add_norm(x, residual, layer.input_norm, eps, layer.qkv)
        qkv = kernels.linear(normed, layer.qkv, layer.qkv_bias)
        norms = None if layer.q_norm is None else (layer.q_norm, layer.k_norm)
        return kernels.rope_store(qkv, norms, eps, self._rotation, layout, kv, query_gains=gains)

    def _after_attention(
        self, seen: Tensor, residual: Tensor, layer: Layer, layout: Layout
    ) -> Tensor:
        """Adds what attention saw to the residual, and returns the MLP's result."""
        kernels, eps, mlp = self.kernels, self.spec.norm_eps, layer.mlp
        x = self._summed(kernels.partial_linear(seen.flatten(1), layer.out, layer.out_bias))
        if isinstance(mlp, Experts):
            x = kernels.add_norm(x, residual, layer.post_norm, eps, mlp.router, mlp.gate_up)
            return self._summed(kernels.experts(x, self._mixture(mlp), layout))
        x = kernels.add_norm(x, residual, layer.post_norm, eps, mlp.gate_up)
        return self._summed(kernels.partial_linear(kernels.gated_linear(x, mlp.gate_up), mlp.down))

    def _mixture(self, experts: Experts) -> Mixture:
        routing = self.spec.routing
        assert routing is not None
        return Mixture(
            router=experts.router,
            bias=experts.bias,
            gate_up=experts.gate_up,
            down=experts.down,
            top_k=routing.top_k,
            sigmoid=routing.score == "sigmoid",
            groups=routing.groups,
            top_groups=routing.top_groups,
            normalize=routing.normalize,
            scale=routing.scale,
            pool=routing.pool,
        )

    def _prepare(self, layer: Layer, fp8: bool) -> Layer:
        """With `fp8`, it quantises every matrix but the router."""
        mlp, prepared = layer.mlp, self._prepared
        gate_up, down = prepared(mlp.gate_up, fp8), prepared(mlp.down, fp8)
        if isinstance(mlp, Experts):
            gate_up, down = self.kernels.pack_experts(gate_up, down)
        mlp = replace(mlp, gate_up=gate_up, down=down)
        return replace(layer, qkv=prepared(layer.qkv, fp8), out=prepared(layer.out, fp8), mlp=mlp)
