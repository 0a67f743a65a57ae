"""The two sets of kernels. They take the same arguments and compute the same functions."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kernels import experts, fill, linear, norm, pick, rope


@dataclass(frozen=True)
class Kernels:
    copy: Callable[[Tensor, Tensor], object]  # (to, from)
    linear: Callable[..., Tensor]
    silu_mul: Callable[[Tensor], Tensor]
    add_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope_store: Callable[..., Tensor]
    experts: Callable[..., Tensor]
    pick: Callable[[Tensor, pick.Sampling, int], pick.Picks]
    fill: Callable[[Tensor, Tensor, pick.Picks, fill.Rules, Tensor], None]


def reference_kernels() -> Kernels:
    return Kernels(
        copy=lambda target, source: target.copy_(source, non_blocking=True),
        linear=linear.linear,
        silu_mul=linear.silu_mul,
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
        linear=linear_triton.linear,
        silu_mul=linear_triton.silu_mul,
        add_norm=norm_triton.add_norm,
        rope_store=rope_triton.rope_store,
        experts=experts_triton.experts,
        pick=pick_triton.pick,
        fill=fill_triton.fill,
    )
