"""Runs a network's layers over its KV pool, eagerly or as a graph. Every rank has one of these."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from inference.config import EngineConfig
from inference.execution.attention import choose_attention
from inference.execution.cuda_graphs import Graphs
from inference.execution.loader import Model
from inference.execution.memory import available_bytes, keep_freed_memory
from inference.execution.staging import Staging
from inference.parallel.group import Group, results
from inference.scheduling.lanes import PassInput
from kernels.host import HostLayout, Ints
from kernels.layout import Layout
from kernels.linear import FP8

Report = Callable[[int], None]  # hears how many graphs have been captured


class Layers:
    hints: Tensor | None = None  # for a pass's layout, if the model is self-conditioned

    def __init__(self, config: EngineConfig, model: Model, page_size: int, table: Ints) -> None:
        """`table` is the page table on the host."""
        self._network = network = model.decoder
        self._fraction, self._host_table, device = config.memory_fraction, table, network.device
        kv_dtype = FP8 if config.kv_dtype == "fp8" else network.dtype
        self._page = torch.empty(1, *network.page_shape(page_size), dtype=kv_dtype, device=device)
        self.page_bytes = self._page.nbytes
        self._pool = network.split_pool(self._page)
        if device.type == "cpu":
            keep_freed_memory()
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self._attention = choose_attention(config.attention, model, self._pool[0])
        self.can_capture = device.type == "cuda" and self._attention.in_graphs is not None
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pages, self._inputs = (Staging(device, network.kernels) for _ in range(2))
        self._graphs: Graphs | None = None
        with self.on_stream():
            self._page_table = torch.zeros(table.shape, dtype=torch.int32, device=device)

    def on_stream(self) -> AbstractContextManager[object]:
        """Selects its CUDA stream. Call the methods below inside it.

        Engines that share a GPU each have a stream.
        """
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def room(self) -> int:
        """Returns the bytes that the device has left for this model."""
        return available_bytes(self._network.device, self._fraction, self._network.nbytes)

    def make_pool(self, slots: int) -> Tensor:
        """Replaces the KV pool, in which each page is contiguous. With 0, it keeps one page."""
        self._graphs = None  # they hold the addresses of the last pool
        pool = self._page.new_empty(slots, *self._page.shape[1:]) if slots else self._page
        self._pool = self._network.split_pool(pool)
        return pool

    def capture(self, sizes: list[int], draft_tokens: int, progress: Report) -> Tensor:
        """Returns the tensor that `forward` will return from any of the graphs."""
        nothing, attention = np.zeros(0, np.int32), self._attention.in_graphs
        assert attention is not None
        self._graphs = Graphs(
            sizes,
            self._network,
            attention,
            self._page_table,
            self._pool,
            HostLayout(nothing, nothing, self._host_table),
            progress,
            self.hints,
            draft_tokens,
        )
        return self._graphs.out

    def set_pages(self, lanes: Ints, slots: Ints) -> None:
        """Uploads the first columns of some rows of the page table."""
        rows, values = self._pages.put([lanes, slots])
        self._page_table[rows, : slots.shape[1]] = values

    def forward(self, pass_input: PassInput) -> Tensor:
        """Returns each token's last hidden state, perhaps followed by padding."""
        graphs, host = self._graphs, pass_input.layout
        if graphs and graphs.fits(pass_input) and not self._attention.is_prompt(pass_input):
            return graphs.forward(pass_input)
        optional = host.optional | ({} if pass_input.read is None else {"read": pass_input.read})
        ids, lanes, indices, *others = self._inputs.put(
            [pass_input.ids.reshape(-1), host.lanes, host.indices, *optional.values()]
        )
        named, unit = dict(zip(optional, others, strict=True)), self._network.spec.unit
        layout = Layout(unit, lanes, indices, self._page_table, self.hints, **named)
        attend = self._attention.eager(pass_input).plan(layout, host)
        return self._network.forward(ids, layout, attend, self._pool)

    def synchronize(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()


class MirroredLayers(Layers):
    """Rank 0's, whose calls the followers repeat.

    Every layer ends in a sum over the ranks. So when a pass has ended here, each of them has
    written its KV too.
    """

    def __init__(
        self, config: EngineConfig, model: Model, page_size: int, table: Ints, group: Group
    ) -> None:
        self._group = group
        opened = group.ask("open_layers", page_size, table.shape)
        super().__init__(config, model, page_size, table)
        results(opened)
        self.can_capture &= group.collective.on_nccl

    def room(self) -> int:
        room = min(super().room(), *results(self._group.ask("layers.room")))
        return room if self._group.collective.on_nccl else room // self._group.size

    def make_pool(self, slots: int) -> Tensor:
        results(self._group.ask("make_pool", slots))
        return super().make_pool(slots)

    def capture(self, sizes: list[int], draft_tokens: int, progress: Report) -> Tensor:
        captured = self._group.ask("capture", sizes, draft_tokens)
        hidden = super().capture(sizes, draft_tokens, progress)
        results(captured)
        return hidden

    def set_pages(self, lanes: Ints, slots: Ints) -> None:
        self._group.tell("set_pages", lanes, slots)
        super().set_pages(lanes, slots)

    def forward(self, pass_input: PassInput) -> Tensor:
        self._group.check()
        tableless = replace(pass_input.layout, page_table=np.zeros(0, np.int32))
        self._group.tell("forward", pass_input._replace(layout=tableless))
        return super().forward(pass_input)
