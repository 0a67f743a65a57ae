"""What the engine needs of a model's network. Each architecture is a subclass in its own file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass

import torch
from torch import Tensor

from inference.models.spec import ModelSpec, Rope
from kernels.experts import Mixture
from kernels.layout import Attend, Layout
from kernels.linear import Quantized, Weight, quantize
from kernels.rope import Rotation, make_rotation
from kernels.suite import Kernels


class Network(ABC):
    """The weights and the forward pass. The KV pool and the pass's input are arguments."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, embedding: Tensor) -> None:
        self.spec, self.kernels, self.embedding = spec, kernels, embedding
        # Set if this is one rank's part of a network. It sums a result over the ranks.
        self.across_ranks: Callable[[Tensor, torch.dtype], Tensor] | None = None

    @abstractmethod
    def forward(self, ids: Tensor, layout: Layout, attend: Attend, pool: list[Tensor]) -> Tensor:
        """Returns hidden states [tokens, hidden], and stores each layer's K and V in `pool`.

        Those outside `layout.read` may be anything.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, vocabulary], with a column for `spec.banned_id` too."""

    @abstractmethod
    def mixtures(self) -> list[Mixture]:
        """Returns the experts of each layer that has any."""

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of its weights. A tied head counts once."""
        return sum({id(part): part.nbytes for part in _weights(vars(self).values())}.values())

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Returns [layer, K or V, KV head, token, dim], or one flat size if the layers differ."""
        shapes = self._layer_shapes(page_size)
        if len(set(shapes)) == 1:
            return len(shapes), *shapes[0]
        return (self.spec.kv_values * page_size,)

    def split_pool(self, pool: Tensor) -> list[Tensor]:
        """Returns each layer's view of a pool of pages: [slot, K or V, KV head, token, dim]."""
        if pool.ndim > 2:
            return list(pool.unbind(1))
        shapes = self._layer_shapes(pool.shape[1] // self.spec.kv_values)
        parts = pool.split([torch.Size(shape).numel() for shape in shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _summed(self, part: Tensor) -> Tensor:
        return self.across_ranks(part, self.dtype) if self.across_ranks else part

    def _layer_shapes(self, page_size: int) -> list[tuple[int, ...]]:
        return [(2, layer.kv_heads, page_size, layer.head_dim) for layer in self.spec.attention]

    def _rotate_by(self, rope: Rope) -> Rotation:
        # The last block is denoised whole, even where it runs past the context.
        positions = self.spec.context_length + self.spec.block_size
        return make_rotation(rope.dims, rope.theta, positions, self.device, rope.speeds, rope.gain)

    def _prepared(self, weight: Weight, fp8: bool = False) -> Weight:
        """Packs a matrix for the kernels, or quantises it, unless it is in FP8 already."""
        if isinstance(weight, Quantized):
            return weight
        return quantize(weight) if fp8 else self.kernels.pack(weight)


def _weights(parts: Iterable[object]) -> Iterable[Weight]:
    for part in parts:
        if isinstance(part, Tensor | Quantized):
            yield part
        elif isinstance(part, list):
            yield from _weights(part)
        elif is_dataclass(part) and not isinstance(part, Rotation):
            yield from _weights(vars(part).values())
