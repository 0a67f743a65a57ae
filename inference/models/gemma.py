"""DiffusionGemma's text network. One set of weights encodes the context and denoises the block."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.models.gemma_config import DECODER, ENCODER, LAYER_NORMS
from inference.models.network import Network
from inference.models.spec import ModelSpec
from inference.models.weights import Mlp, WeightReader
from kernels.experts import Mixture
from kernels.host import Role
from kernels.layout import Attend, Layout, TokenAttend
from kernels.linear import Weight
from kernels.pick import Picks
from kernels.rope import Values
from kernels.suite import Kernels

SIDES = ENCODER, DECODER
SPARE_COLUMNS = 16  # of logits, for the banned id. So many keep the rows aligned.


@dataclass
class _Layer:
    input_norm: Tensor  # [1, hidden]
    attended_norm: Tensor  # [1, hidden]
    branch_norms: Tensor  # [3, hidden]: before the MLP, the experts and the router
    joining_norms: Tensor  # [3, hidden]: after the MLP, the experts and their sum
    qkv: Weight  # without V's rows, where the layer takes its values from its keys
    q_norm: Tensor
    k_norm: Tensor
    out: Weight
    mlp: Mlp
    mixture: Mixture


class Gemma(Network):
    def __init__(self, spec: ModelSpec, reader: WeightReader, kernels: Kernels, fp8: bool) -> None:
        super().__init__(spec, kernels, reader.tensor(f"{DECODER}.embed_tokens.weight"))
        self.layers = [self._read_layer(reader, index, fp8) for index in range(spec.layers)]
        # [layer, 2]: what multiplies a layer's result, for the context and for a block.
        names = (f"{side}.layers.{n}.layer_scalar" for n in range(spec.layers) for side in SIDES)
        self._scalars = reader.tensor(*names).view(-1, len(SIDES))
        self._hint_norm = reader.tensor(f"{DECODER}.self_conditioning.pre_norm.weight")
        self._hint_mlp = self._read_mlp(reader, f"{DECODER}.self_conditioning", fp8=False)
        self.norm = reader.tensor(f"{DECODER}.norm.weight")
        self.head = kernels.pack(self.embedding)
        # The makers round this to the weights' type.
        self._embedding_scale = torch.tensor(spec.hidden**0.5, dtype=self.dtype).item()
        ropes = {layer.rope for layer in spec.attention}
        rotations = {rope: self._rotate_by(rope) for rope in ropes}
        self._rotations = [rotations[layer.rope] for layer in spec.attention]

    def forward(self, ids: Tensor, layout: Layout, attend: Attend, pool: list[Tensor]) -> Tensor:
        assert layout.roles is not None and layout.hints is not None
        in_block = layout.roles != Role.CONTEXT
        x = F.embedding(ids, self.embedding) * self._embedding_scale
        hint = self._mlp(self._rms(layout.hints[: len(ids)], self._hint_norm), self._hint_mlp)
        hinted = self._rms(x + (hint.sum(1) if hint.ndim == 3 else hint))
        residual = torch.where(in_block[:, None], hinted, x)
        scalars = torch.where(in_block, self._scalars[:, 1:], self._scalars[:, :1])
        x = self._rms(residual, self.layers[0].input_norm[0])
        next_norms = [*(layer.input_norm for layer in self.layers[1:]), self.norm[None]]
        sandwich, eps = self.kernels.sandwich_norm, self.spec.norm_eps
        for index, (layer, kv) in enumerate(zip(self.layers, pool, strict=True)):
            seen = self._attention(x, index, layout, attend, kv)
            to_mlp, to_experts, routed_by = sandwich(
                [seen], layer.attended_norm, residual, layer.branch_norms, eps
            )
            dense = self._mlp(to_mlp, layer.mlp)
            mixed = self.kernels.experts(to_experts, layer.mixture, layout, routed_by)
            [x] = sandwich(
                [dense, mixed],
                layer.joining_norms,
                residual,
                next_norms[index],
                eps,
                scalars[index],
            )
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.cap_logits(self.uncapped(hidden), self.spec.logit_cap, SPARE_COLUMNS)

    def uncapped(self, hidden: Tensor) -> Tensor:
        """Returns logits for kernels that cap them as they read, which moves far fewer bytes."""
        return self.kernels.linear(hidden, self.head)

    def mixtures(self) -> list[Mixture]:
        return [layer.mixture for layer in self.layers]

    def hints(
        self, logits: Tensor, cap: float | None, temperatures: Tensor, likeliest: Picks
    ) -> Tensor:
        """Returns the expected embedding of each row, which the next pass is conditioned on."""
        probabilities = self.embedding.new_empty(len(logits), self.spec.vocab_size)
        self.kernels.probabilities(logits, cap, temperatures, likeliest, probabilities)
        return probabilities @ self.embedding * self._embedding_scale

    def _attention(
        self, x: Tensor, index: int, layout: Layout, attend: Attend, kv: Tensor
    ) -> Tensor:
        kernels, layer, own = self.kernels, self.layers[index], self.spec.attention[index]
        qkv, norms = kernels.linear(x, layer.qkv), (layer.q_norm, layer.k_norm)
        values = Values.NORMED_KEYS if own.keys_as_values else Values.NORMED
        rotation = self._rotations[index]
        q = kernels.rope_store(qkv, norms, self.spec.norm_eps, rotation, layout, kv, values)
        seen = cast(TokenAttend, attend)(q, kv, window=own.window, scale=1.0)
        return kernels.partial_linear(seen.flatten(1), layer.out)

    def _mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        inner = self.kernels.gated_linear(x, mlp.gate_up, gelu=True)
        return self.kernels.partial_linear(inner, mlp.down)

    def _rms(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight, self.spec.norm_eps)

    def _read_mlp(self, reader: WeightReader, at: str, fp8: bool) -> Mlp:
        mlp = reader.mlp(at)
        return Mlp(self._prepared(mlp.gate_up, fp8), self._prepared(mlp.down, fp8))

    def _read_layer(self, reader: WeightReader, index: int, fp8: bool) -> _Layer:
        at, routing = f"{DECODER}.layers.{index}", self.spec.routing
        assert routing is not None
        down = reader.tensor(f"{at}.experts.down_proj")
        down *= reader.tensor(f"{at}.router.per_expert_scale")[:, None, None]
        gate_up = self._prepared(reader.tensor(f"{at}.experts.gate_up_proj"), fp8)
        gate_up, packed_down = self.kernels.pack_experts(gate_up, self._prepared(down, fp8))
        mixture = Mixture(
            router=reader.tensor(f"{at}.router.proj.weight"),
            bias=None,
            gate_up=gate_up,
            down=packed_down,
            top_k=routing.top_k,
            sigmoid=False,
            groups=1,
            top_groups=1,
            normalize=True,
            scale=1.0,
            gelu=True,
        )
        parts = "qk" if self.spec.attention[index].keys_as_values else "qkv"
        qkv = reader.matrix(*(f"{at}.self_attn.{part}_proj.weight" for part in parts))
        before, attended, to_mlp, from_mlp, to_experts, from_experts, from_both = (
            reader.tensor(f"{at}.{name}.weight") for name in LAYER_NORMS
        )
        to_router = reader.tensor(f"{at}.router.scale") * self.spec.hidden**-0.5
        return _Layer(
            input_norm=before[None],
            attended_norm=attended[None],
            branch_norms=torch.stack([to_mlp, to_experts, to_router]),
            joining_norms=torch.stack([from_mlp, from_experts, from_both]),
            qkv=self._prepared(qkv, fp8),
            q_norm=reader.tensor(f"{at}.self_attn.q_norm.weight"),
            k_norm=reader.tensor(f"{at}.self_attn.k_norm.weight"),
            out=self._prepared(reader.matrix(f"{at}.self_attn.o_proj.weight"), fp8),
            mlp=self._read_mlp(reader, f"{at}.mlp", fp8),
            mixture=mixture,
        )
