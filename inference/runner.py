"""Runs a pass on the device: the layers, then the head and the choice of tokens."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from inference.denoise import Readout
from inference.graphs import Graphs
from inference.lanes import Batch, Lanes
from inference.models.decoder import Decoder
from inference.routes import AttentionRoutes
from inference.staging import Staging
from kernels.fill import Rules
from kernels.host import HostLayout, Ints
from kernels.layout import Layout
from kernels.pick import Picks, Sampling

# Rows of logits held at once. The reference sampler keeps several int64 copies of them.
HEAD_ROWS = {True: 2048, False: 128}


@dataclass(frozen=True)
class Pass:
    """A pass in flight. `wait` gives the blocks of `readout.choice`, and the pass's milliseconds."""

    batch: Batch
    readout: Readout | None
    wait: Callable[[], tuple[Ints, float]]


class Runner:
    def __init__(
        self, decoder: Decoder, lanes: Lanes, attention: AttentionRoutes, tuned: bool
    ) -> None:
        self._decoder, self._lanes, self._attention = decoder, lanes, attention
        self._head_rows = HEAD_ROWS[tuned]
        device, kernels = decoder.device, decoder.kernels
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pages, self._inputs, self._head = (Staging(device, kernels) for _ in range(3))
        self._graphs: Graphs | None = None
        self._pool: list[Tensor] = []
        shape = len(lanes.active), decoder.spec.block_size
        self._blocks = torch.empty(shape, dtype=torch.int32, pin_memory=self._stream is not None)
        with self.on_stream():
            self._page_table = torch.zeros(lanes.page_table.shape, dtype=torch.int32, device=device)

    def on_stream(self) -> AbstractContextManager[object]:
        """Every call below is made inside this. Engines that share a GPU each have a stream."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def use_pool(self, pool: Tensor) -> None:
        """[slot, layer, K or V, KV head, token, dim]: a page is one run of bytes."""
        self._pool = list(pool.unbind(1))

    def capture(self, sizes: list[int], progress: Callable[[int], None]) -> None:
        nothing = np.zeros(0, np.int32)
        idle = HostLayout(nothing, nothing, self._lanes.page_table)
        attention = self._attention.in_graphs
        assert attention is not None
        self._graphs = Graphs(
            sizes, self._decoder, attention, self._page_table, self._pool, idle, progress
        )

    def send_pages(self) -> None:
        lanes = self._lanes
        if lanes.stale_pages:
            stale = np.fromiter(lanes.stale_pages, np.int32)
            lanes.stale_pages.clear()
            width = max(1, lanes.paged[stale].max() // lanes.page_blocks)
            rows, slots = self._pages.put([stale, lanes.page_table[stale, :width]])
            self._page_table[rows, :width] = slots

    def launch(self, batch: Batch, begin: Callable[[Batch], Readout | None]) -> Pass:
        if self._stream is None:
            # A CPU has nothing to overlap with, so the work waits until its result is asked for.
            # That way the text of one pass is never held up by the next.
            readout = begin(batch)
            return Pass(batch, readout, lambda: self._run_now(batch, readout))

        started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        started.record(self._stream)
        hidden = self.forward(batch)
        if (readout := begin(batch)) is not None:
            self._read_out(hidden, readout)
        ended.record(self._stream)

        def wait() -> tuple[Ints, float]:
            ended.synchronize()
            return self._chosen_blocks(readout), started.elapsed_time(ended)

        return Pass(batch, readout, wait)

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of each token of the batch, perhaps with padding after them."""
        if self._graphs and self._graphs.hold(batch) and not self._attention.is_prompt(batch):
            return self._graphs.forward(batch)
        host = batch.layout
        ids, lanes, indices = self._inputs.put([batch.ids.reshape(-1), host.lanes, host.indices])
        layout = Layout(self._decoder.spec.block_size, lanes, indices, self._page_table)
        attend = self._attention.eager(batch).plan(layout, host)
        return self._decoder.forward(ids, layout, attend, self._pool)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        self._graphs, self._pool = None, []

    def _run_now(self, batch: Batch, readout: Readout | None) -> tuple[Ints, float]:
        started = time.perf_counter()
        hidden = self.forward(batch)
        if readout is not None:
            self._read_out(hidden, readout)
        return self._chosen_blocks(readout), (time.perf_counter() - started) * 1e3

    def _read_out(self, hidden: Tensor, readout: Readout) -> None:
        decoder, kernels = self._decoder, self._decoder.kernels
        arrays = readout.hidden_rows, readout.choice.before, readout.pick_rows
        hidden_rows, before, pick_rows, *settings = self._head.put(
            [*arrays, *readout.sampling, *readout.rules]
        )
        sampling, rules = settings[: len(readout.sampling)], settings[len(readout.sampling) :]
        parts = []
        for start in range(0, len(hidden_rows), self._head_rows):
            part = slice(start, start + self._head_rows)
            logits = decoder.logits(hidden.index_select(0, hidden_rows[part]))
            own = Sampling(*(values[part] for values in sampling))
            parts.append(kernels.pick(logits, own, decoder.spec.mask_id))
            del logits  # or two would be held at once
        picks = parts[0] if len(parts) == 1 else Picks(*map(torch.cat, zip(*parts, strict=True)))
        kernels.fill(before, pick_rows, picks, Rules(*rules), self._blocks[: len(before)])

    def _chosen_blocks(self, readout: Readout | None) -> Ints:
        return self._blocks.numpy()[: len(readout.choice.lanes) if readout else 0].copy()
