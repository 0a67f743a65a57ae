"""The sets of kernels. They take the same arguments and compute the same functions.

With `invariant`, a token's result is the same to the bit in any pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from kernels import experts, fill, linear, norm, pick, rope, softmax
from kernels.fill import Rules
from kernels.invariant import by_tiles
from kernels.linear import Weight
from kernels.pick import Picks


@dataclass(frozen=True)
class Kernels:
    copy: Callable[[Tensor, Tensor], object]  # (to, from)
    pack: Callable[[Tensor], Tensor]  # once for each matrix, at load
    pack_experts: Callable[[Weight, Weight], tuple[Weight, Weight]]  # (gate and up, down)
    linear: Callable[..., Tensor]
    partial_linear: Callable[..., Tensor]  # for add_norm, which sums any parts
    gated_linear: Callable[..., Tensor]
    add_norm: Callable[..., Any]  # a tensor, or for FP8 readers, what only products can read
    sandwich_norm: Callable[..., Tensor]
    rope_store: Callable[..., Tensor]
    experts: Callable[..., Tensor]
    cap_logits: Callable[[Tensor, float | None, int], Tensor]
    probabilities: Callable[[Tensor, float | None, Tensor, Picks, Tensor], None]
    pick: Callable[..., Picks]
    rank: Callable[[Tensor, Picks, int, Tensor], None]
    fill: Callable[[Tensor, Tensor, Picks, Rules, Tensor], None]


def reference_kernels(invariant: bool = False) -> Kernels:
    product = by_tiles(linear.linear) if invariant else linear.linear
    return Kernels(
        copy=lambda target, source: target.copy_(source, non_blocking=True),
        pack=linear.pack,
        pack_experts=lambda gate_up, down: (gate_up, down),
        linear=product,
        partial_linear=product,
        gated_linear=by_tiles(linear.gated_linear) if invariant else linear.gated_linear,
        add_norm=norm.add_norm,
        sandwich_norm=norm.sandwich_norm,
        rope_store=rope.rope_store,
        experts=partial(experts.experts, invariant=invariant),
        cap_logits=softmax.cap_logits,
        probabilities=softmax.probabilities,
        pick=pick.pick,
        rank=pick.rank,
        fill=fill.fill,
    )


def tuned_kernels(invariant: bool = False) -> Kernels:
    # Imported late: a CPU install has no Triton.
    from kernels import (
        experts_triton,
        fill_triton,
        invariant_triton,
        launch,
        linear_triton,
        norm_triton,
        pick_triton,
        rope_triton,
        softmax_triton,
    )

    products = invariant_triton if invariant else linear_triton
    return Kernels(
        copy=launch.copy,
        pack=lambda weight: weight,
        pack_experts=lambda gate_up, down: (gate_up, down),
        linear=products.linear,
        partial_linear=products.partial_linear,
        gated_linear=products.gated_linear,
        add_norm=norm_triton.add_norm,
        sandwich_norm=norm_triton.sandwich_norm,
        rope_store=rope_triton.rope_store,
        experts=partial(experts_triton.experts, invariant=invariant),
        cap_logits=softmax_triton.cap_logits,
        probabilities=softmax_triton.probabilities,
        pick=pick_triton.pick,
        rank=pick_triton.rank,
        fill=fill_triton.fill,
    )


def hopper_kernels(invariant: bool = False) -> Kernels:
    """Returns the tuned kernels with the matrix products of an H100 or H200, for bfloat16."""
    from kernels.hopper import experts as hopper_experts
    from kernels.hopper.linear import Products

    products = Products(invariant)
    return replace(
        tuned_kernels(invariant),
        linear=products.linear,
        partial_linear=products.partial_linear,
        gated_linear=products.gated_linear,
        pack_experts=hopper_experts.pack_experts,
        experts=partial(hopper_experts.experts, invariant=invariant),
    )
