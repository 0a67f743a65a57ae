"""Routing and the mixture of experts, in plain torch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.invariant import by_tiles
from kernels.layout import Layout
from kernels.linear import Weight, gated_linear, linear


@dataclass(frozen=True)
class Mixture:
    """One layer's experts. Those past the router's last row are shared: every token uses them."""

    router: Tensor  # [routed, hidden]
    bias: Tensor | None  # [routed], float32; it steers the choice but not the weights
    gate_up: Weight  # [routed + shared, 2 * inner, hidden]
    down: Weight  # [routed + shared, hidden, inner]
    top_k: int
    sigmoid: bool  # else softmax
    groups: int
    top_groups: int
    normalize: bool
    scale: float
    pool: tuple[int, int] | None = None  # each run of so many tokens shares so many experts
    gelu: bool = False  # else SiLU

    @property
    def shared(self) -> int:
        return self.gate_up.shape[0] - len(self.router)


def _score(x: Tensor, mixture: Mixture) -> Tensor:
    if mixture.sigmoid:
        return F.linear(x.float(), mixture.router.float()).sigmoid()
    return F.linear(x, mixture.router).float().softmax(-1)


def route(x: Tensor, mixture: Mixture, invariant: bool = False) -> tuple[Tensor, Tensor]:
    """Returns each token's routed experts and their float32 weights, both [tokens, top_k]."""
    scores = (by_tiles(_score) if invariant else _score)(x, mixture)
    choice = scores if mixture.bias is None else scores + mixture.bias
    if mixture.top_groups < mixture.groups:
        grouped = choice.unflatten(1, (mixture.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(mixture.top_groups).indices
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        choice = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    if mixture.pool:
        blocks = choice.unflatten(0, (-1, mixture.pool[0]))
        ranking = blocks.amax(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
        choice = blocks.masked_fill(ranking.argsort(2) >= mixture.pool[1], -torch.inf).flatten(0, 1)
    chosen = choice.topk(mixture.top_k).indices
    weights = scores.gather(1, chosen)
    if mixture.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * mixture.scale


def experts(
    x: Tensor,
    mixture: Mixture,
    layout: Layout,
    routed_by: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """Returns the weighted sum of each token's experts. The router reads `routed_by`, or else x."""

    def one(rows: Tensor, expert: int) -> Tensor:
        inner = gated_linear(rows, mixture.gate_up[expert], mixture.gelu)
        return linear(inner, mixture.down[expert])

    apply = by_tiles(one) if invariant else one
    chosen, weights = route(x if routed_by is None else routed_by, mixture, invariant)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        tokens, rank = (chosen == expert).nonzero(as_tuple=True)
        out.index_add_(0, tokens, apply(x[tokens], expert) * weights[tokens, rank, None])
    for shared in range(mixture.shared):
        out += apply(x, len(mixture.router) + shared)
    return out.to(x.dtype)
