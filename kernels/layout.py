"""Where the tokens of a pass sit: in which sequences, at which positions, on which pages.

A pass is a list of whole blocks. Each belongs to a lane, which is one sequence's row of the page
table, and a lane's blocks are neighbours in the list, in order. One layer's KV is
[slot, K or V, KV head, token of the page, dim].
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Layout:
    block_size: int
    lanes: Tensor  # [blocks]
    indices: Tensor  # [blocks], each block's place in its sequence
    page_table: Tensor  # [lanes, pages] -> slot


# (q [tokens, heads, dim], one layer's KV) -> [tokens, heads, dim]
Attend = Callable[[Tensor, Tensor], Tensor]
