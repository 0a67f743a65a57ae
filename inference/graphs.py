"""CUDA graphs of the layers, one for each size of pass. A pass is padded up to the next size."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from inference.lanes import Batch
from inference.models.decoder import Decoder
from inference.staging import aligned
from kernels.attention import GraphAttention
from kernels.host import PADDING, HostLayout
from kernels.layout import Layout

MOST_TOKENS = 4096  # a longer pass hides its own launches


def graph_sizes(block_size: int, most_blocks: int) -> list[int]:
    """In blocks. Steps are 16 tokens at first, then grow so that padding stays near an eighth."""
    most_blocks = max(1, min(most_blocks, MOST_TOKENS // block_size))
    sizes, tokens = {most_blocks}, 8
    while tokens < most_blocks * block_size:
        sizes.add(-(-tokens // block_size))
        tokens += max(min(tokens, 16), min(256, (1 << tokens.bit_length()) // 16))
    return sorted(sizes)


class _Graph:
    """The graph reads its inputs from pinned memory itself, so a replay is the only launch."""

    def __init__(
        self,
        blocks: int,
        decoder: Decoder,
        attention: GraphAttention,
        page_table: Tensor,
        pool: list[Tensor],
    ) -> None:
        size = decoder.spec.block_size
        sizes = [aligned(blocks * size), aligned(blocks), aligned(blocks)]
        self._pinned = torch.zeros(sum(sizes), dtype=torch.int32, pin_memory=True)
        self._inputs = torch.zeros_like(self._pinned, device=decoder.device)
        self._ids, self._lanes, self._indices = (part.numpy() for part in self._pinned.split(sizes))
        ids, lanes, indices = self._inputs.split(sizes)
        self._device_ids = ids[: blocks * size]
        self._layout = Layout(size, lanes[:blocks], indices[:blocks], page_table)
        self._attend = attention.replayable(self._layout)
        self._decoder, self._pool = decoder, pool
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, idle: HostLayout, out: Tensor, memory: tuple[int, int]) -> None:
        """`idle` has no blocks, so the trial run, which compiles the kernels, writes no KV."""
        self._lanes[:] = PADDING
        self._attend.update(idle)
        self._forward(out)
        torch.cuda.current_stream().synchronize()
        self._graph.capture_begin(memory, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            self._forward(out)
        finally:
            self._graph.capture_end()

    def _forward(self, out: Tensor) -> None:
        self._decoder.kernels.copy(self._inputs, self._pinned)
        hidden = self._decoder.forward(self._device_ids, self._layout, self._attend, self._pool)
        out[: len(hidden)] = hidden

    def replay(self, batch: Batch) -> None:
        """The previous pass must have ended: it reads the same buffers."""
        host, blocks = batch.layout, len(batch.ids)
        self._ids[: batch.ids.size] = batch.ids.reshape(-1)
        self._lanes[:blocks] = host.lanes
        self._lanes[blocks:] = PADDING
        self._indices[:blocks] = host.indices
        self._attend.update(host)
        self._graph.replay()


class Graphs:
    def __init__(
        self,
        sizes: list[int],
        decoder: Decoder,
        attention: GraphAttention,
        page_table: Tensor,
        pool: list[Tensor],
        idle: HostLayout,
        progress: Callable[[int], None],
    ) -> None:
        self._sizes = sizes
        tokens = sizes[-1] * decoder.spec.block_size
        self._out = decoder.embedding.new_empty(tokens, decoder.spec.hidden)
        self._graphs = [_Graph(size, decoder, attention, page_table, pool) for size in sizes]
        memory = torch.cuda.graph_pool_handle()
        # The largest first, so that the others fit in the memory that it leaves behind.
        for done, graph in enumerate(reversed(self._graphs), 1):
            graph.capture(idle, self._out, memory)
            progress(done)

    def hold(self, batch: Batch) -> bool:
        return len(batch.ids) <= self._sizes[-1]

    def forward(self, batch: Batch) -> Tensor:
        self._graphs[bisect_left(self._sizes, len(batch.ids))].replay(batch)
        return self._out
