"""The two sets of kernels. They take the same arguments and compute the same functions."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kernels import experts, fill, linear, norm, pick, rope
from kernels.fill import Rules
from kernels.pick import Picks, Sampling


@dataclass(frozen=True)
class Kernels:
    copy: Callable[[Tensor, Tensor], object]  # (to, from)
    pack: Callable[[Tensor], Tensor]  # once for each matrix, at load
    linear: Callable[..., Tensor]
    partial_linear: Callable[..., Tensor]  # for add_norm, which sums any parts
    gated_linear: Callable[..., Tensor]
    add_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope_store: Callable[..., Tensor]
    experts: Callable[..., Tensor]
    pick: Callable[[Tensor, Sampling, int], Picks]
    fill: Callable[[Tensor, Tensor, Picks, Rules, Tensor], None]


def reference_kernels() -> Kernels:
    return Kernels(
        copy=lambda target, source: target.copy_(source, non_blocking=True),
        pack=linear.pack,
        linear=linear.linear,
        partial_linear=linear.linear,
        gated_linear=linear.gated_linear,
        add_norm=norm.add_norm,
        rope_store=rope.rope_store,
        experts=experts.experts,
        pick=pick.pick,
        fill=fill.fill,
    )


def tuned_kernels() -> Kernels:
    # Imported late: a CPU install has no Triton.
    from kernels import (
        experts_triton,
        fill_triton,
        launch,
        linear_triton,
        norm_triton,
        pick_triton,
        rope_triton,
    )

    return Kernels(
        copy=launch.copy,
        pack=lambda weight: weight,
        linear=linear_triton.linear,
        partial_linear=linear_triton.partial_linear,
        gated_linear=linear_triton.gated_linear,
        add_norm=norm_triton.add_norm,
        rope_store=rope_triton.rope_store,
        experts=experts_triton.experts,
        pick=pick_triton.pick,
        fill=fill_triton.fill,
    )
