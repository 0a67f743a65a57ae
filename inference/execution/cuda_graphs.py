"""Captures the layers as one CUDA graph for each pass size. A pass is padded to the next size."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from inference.execution.staging import pinned_places
from inference.models.network import Network
from inference.scheduling.lanes import PassInput
from kernels.attention import GraphAttention
from kernels.host import BRANCHES, PADDING, SIGHTS, HostLayout
from kernels.layout import Layout

MOST_TOKENS = 4096  # in a longer pass, the time to launch kernels is hidden by their work


def graph_sizes(block_size: int, most_blocks: int) -> list[int]:
    """Returns the sizes to capture, in blocks.

    They are 8 tokens apart up to 512, and at most a sixteenth of the size apart after that.
    """
    most_blocks = max(1, min(most_blocks, MOST_TOKENS // block_size))
    sizes, tokens = {most_blocks}, 8
    while tokens < most_blocks * block_size:
        sizes.add(-(-tokens // block_size))
        tokens += 8 if tokens < 512 else (1 << tokens.bit_length()) // 32
    return sorted(sizes)


def record(work: Callable[[], None], memory: tuple[int, int]) -> torch.cuda.CUDAGraph:
    """Captures `work`, whose kernels must have been compiled. Other threads may use the GPU."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(memory, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        work()
    finally:
        graph.capture_end()
    return graph


class _Graph:
    """One captured size. It copies its own inputs from pinned memory, so it is one launch."""

    def __init__(
        self,
        blocks: int,
        decoder: Network,
        attention: GraphAttention,
        page_table: Tensor,
        pool: list[Tensor],
        hints: Tensor | None,
        forked: bool,
    ) -> None:
        size = decoder.spec.unit
        optional = SIGHTS * decoder.spec.token_causal + BRANCHES * forked
        lengths = [blocks * size] + [blocks] * (2 + len(optional))
        self._inputs = pinned_places([np.zeros(n, np.int32) for n in lengths], decoder.device)
        self._ids, self._lanes, self._indices, *self._optional = self._inputs.on_host
        self._device_ids, lanes, indices, *others = self._inputs.on_device
        named = dict(zip(optional, others, strict=True))
        self._layout = Layout(size, lanes, indices, page_table, hints, **named)
        self._attend = attention.replayable(self._layout)
        self._decoder, self._pool = decoder, pool

    def capture(self, idle: HostLayout, out: Tensor, memory: tuple[int, int]) -> None:
        """Compiles the kernels in a trial run, then captures the graph.

        `idle` has no blocks, so the trial writes no KV.
        """
        self._lanes[:] = PADDING
        self._attend.update(idle)
        self._forward(out)
        torch.cuda.current_stream().synchronize()
        self._attend.update(idle)
        self._graph = record(lambda: self._forward(out), memory)

    def _forward(self, out: Tensor) -> None:
        self._decoder.kernels.copy(*self._inputs.copied)
        hidden = self._decoder.forward(self._device_ids, self._layout, self._attend, self._pool)
        out[: len(hidden)] = hidden

    def replay(self, pass_input: PassInput) -> None:
        """Runs a pass. The previous one must have ended, since it reads the same buffers."""
        host, blocks = pass_input.layout, len(pass_input.ids)
        self._ids[: pass_input.ids.size] = pass_input.ids.reshape(-1)
        self._lanes[:blocks] = host.lanes
        self._lanes[blocks:] = PADDING
        self._indices[:blocks] = host.indices
        for target, given in zip(self._optional, host.sights + host.branches, strict=True):
            target[:blocks] = given
        self._attend.update(host)
        self._graph.replay()


class Graphs:
    def __init__(
        self,
        sizes: list[int],
        decoder: Network,
        attention: GraphAttention,
        page_table: Tensor,
        pool: list[Tensor],
        idle: HostLayout,
        progress: Callable[[int], None],
        hints: Tensor | None,
        draft_tokens: int,
    ) -> None:
        """A pass with forks has at most `draft_tokens`.

        Such passes have graphs of their own, since reading forks slows attention a little.
        """
        unit, memory = decoder.spec.unit, torch.cuda.graph_pool_handle()
        self.out = decoder.embedding.new_empty(sizes[-1] * unit, decoder.spec.hidden)
        self._sizes = sizes
        self._graphs: dict[tuple[int, bool], _Graph] = {}
        with_forks = sizes[: bisect_left(sizes, draft_tokens // unit) + 1] if draft_tokens else []
        # The largest first, so that the others fit in the memory that it leaves behind.
        for done, size in enumerate(reversed(sizes), 1):
            for forked in {False, size in with_forks}:
                graph = _Graph(size, decoder, attention, page_table, pool, hints, forked)
                graph.capture(idle, self.out, memory)
                self._graphs[size, forked] = graph
            progress(done)

    def fits(self, pass_input: PassInput) -> bool:
        return len(pass_input.ids) <= self._sizes[-1]

    def forward(self, pass_input: PassInput) -> Tensor:
        size = self._sizes[bisect_left(self._sizes, len(pass_input.ids))]
        self._graphs[size, bool(pass_input.layout.branches)].replay(pass_input)
        return self.out
