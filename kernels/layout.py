"""Where the tokens of a pass sit: in which sequences, at which positions, on which pages.

A pass is a list of whole blocks. Each belongs to a lane, which is one sequence's row of the page
table, and a lane's blocks are neighbours in the list, in order. One layer's KV is
[slot, K or V, KV head, token of the page, dim].

Where the context is causal token by token, each block of the list is one token, and the layout
says which tokens are denoised together.

A draft is a block that stands in for an earlier one of its lane. Its KV lies at its own index, but
it skips the blocks from its trunk up to its fork: it does not see them, and its positions are that
much lower. Both are 0 for any other block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    block_size: int
    lanes: Tensor  # [blocks]
    indices: Tensor  # [blocks], each block's place in its sequence
    page_table: Tensor  # [lanes, pages] -> slot
    hints: Tensor | None = None  # [tokens or more, hidden], for a self-conditioned model
    starts: Tensor | None = None  # [tokens]: the first position of those denoised with it
    ends: Tensor | None = None  # [tokens]: one past the last. A context token is alone.
    roles: Tensor | None = None  # [tokens], each a `kernels.host.Role`
    trunks: Tensor | None = None  # [blocks], if the pass may have drafts
    forks: Tensor | None = None  # [blocks]
    read: Tensor | None = None  # the only tokens whose last hidden states are needed


# (q [tokens, heads, dim], one layer's KV) -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor], Tensor]


class TokenAttend(Protocol):
    """The Attend of a layout that has `starts` and `ends`."""

    def __call__(
        self, q: Tensor, kv: Tensor, window: int = 0, scale: float | None = None
    ) -> Tensor:
        """With a window, a token sees only `window - 1` positions before its start."""
