"""A layer's experts on Hopper, in two launches of product.cu."""

from torch import Tensor

from kernels import experts_triton
from kernels.experts import Mixture
from kernels.hopper.product import EXPERT_SHAPES, Activation, Tiling, in_panels, product, suits
from kernels.layout import Layout
from kernels.linear import Rows, Weight, exact
from kernels.route_triton import route

SHORT, TALL = EXPERT_SHAPES
# By the mean length of a queue, up to. A narrower tile leaves room for more steps in flight.
TILINGS = (
    (5, Tiling(SHORT, 32)),
    (12, Tiling(SHORT, 64)),
    (24, Tiling(SHORT, 128)),
    (float("inf"), Tiling(TALL, 176)),
)


def pack_experts(gate_up: Weight, down: Weight) -> tuple[Weight, Weight]:
    """Puts both in panels, if the kernel can read them."""
    return (
        (in_panels(gate_up), in_panels(down)) if suits(gate_up) and suits(down) else (gate_up, down)
    )


def experts(
    x: Rows,
    mixture: Mixture,
    layout: Layout,
    routed_by: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """As `experts_triton.experts`, to which it leaves weights that are not in panels."""
    if len(mixture.down.shape) == 3:
        return experts_triton.experts(x, mixture, layout, routed_by, invariant)
    tokens, hidden = exact(x).shape
    mean_queue = tokens * mixture.top_k / len(mixture.router)
    tiling = next(tiling for longest, tiling in TILINGS if mean_queue <= longest)
    queues = route(exact(x) if routed_by is None else routed_by, mixture, layout, invariant)
    activation = Activation.GELU if mixture.gelu else Activation.SILU
    inner = product(x, mixture.gate_up, activation, tiling, queues)
    return product(inner, mixture.down, Activation.NONE, tiling, queues).view(tokens, -1, hidden)
