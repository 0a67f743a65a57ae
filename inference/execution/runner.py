"""Runs a pass on the device: the layers, then the head and the choice of tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from inference.decoding.denoise import Denoiser, SamplingPlan
from inference.decoding.extras import Extras
from inference.decoding.plans import ExtrasPlan
from inference.execution.cuda_graphs import MOST_TOKENS
from inference.execution.layers import Layers, Report
from inference.execution.sampling import Sampler
from inference.models.network import Network
from inference.scheduling.lanes import Flags, Lanes, PassInput, Spans
from kernels.host import Ints


@dataclass(frozen=True)
class Pass:
    """A pass in flight."""

    spans: Spans
    plan: SamplingPlan | None
    extras: ExtrasPlan | None
    wait: Callable[[], Ints]  # waits, and returns the new blocks of `plan.targets`
    milliseconds: Callable[[], float]  # valid after `wait`


class Runner:
    def __init__(
        self,
        decoder: Network,
        lanes: Lanes,
        layers: Layers,
        denoising: tuple[Denoiser, type[Sampler]],
        tuned: bool,
        pass_tokens: int,
    ) -> None:
        """Call its methods inside `layers.on_stream`."""
        self.lanes, self.layers, self._stream = lanes, layers, layers.stream
        self.denoiser, sampler = denoising
        self.extras = Extras(decoder.spec, lanes, self.denoiser)
        # Two pairs: one pass is timed after the next has been launched.
        pairs = range(2 if self._stream else 0)
        self._events = cycle([[torch.cuda.Event(enable_timing=True) for _ in pairs] for _ in pairs])
        with layers.on_stream():
            self._sampler = sampler(decoder, lanes, tuned, pass_tokens)
        layers.hints = self._sampler.hints

    def capture(self, sizes: list[int], progress: Report) -> None:
        """Captures the graphs of the layers, for passes of `sizes` blocks, and of the sampler."""
        self._sampler.capture(self.layers.capture(sizes, self.denoiser.draft_tokens, progress))

    def send_pages(self) -> None:
        """Uploads the rows of the page table that have changed."""
        lanes = self.lanes
        if lanes.stale_pages:
            stale = np.fromiter(lanes.stale_pages, np.int32)
            lanes.stale_pages.clear()
            width = max(1, lanes.paged[stale].max() // lanes.page_blocks)
            self.layers.set_pages(stale, lanes.page_table[stale, :width])

    def launch(self, pass_input: PassInput) -> Pass:
        """Starts a pass. The previous one must have been waited for."""
        if self._stream is None:
            return self._defer(pass_input)
        extended, (started, ended) = self._complete(pass_input), next(self._events)
        started.record(self._stream)
        hidden = self.forward(extended)
        spans = self.lanes.launched(pass_input)
        plan = self.denoiser.begin(spans)
        extras = self.extras.plan(plan) if plan else None  # computes masks while the layers run
        if plan is not None:
            self._sampler.sample(hidden, plan, extras)
        ended.record(self._stream)
        blocks = self._sampler.blocks(plan)

        def wait() -> Ints:
            ended.synchronize()
            return self.denoiser.finish(plan, blocks.copy()) if plan else blocks

        return Pass(spans, plan, extras, wait, lambda: started.elapsed_time(ended))

    def apply(self, ended: Pass, blocks: Ints) -> Flags:
        """Stores the blocks that a pass returned, and says which have output."""
        if ended.extras:
            return self.extras.apply(ended.extras, blocks)
        return self.denoiser.apply(ended.plan, blocks) if ended.plan else np.zeros(0, np.bool_)

    def forward(self, pass_input: PassInput) -> Tensor:
        """Runs the layers. Returns each token's last hidden state, perhaps followed by padding."""
        self._sampler.write_hints(pass_input)
        return self.layers.forward(pass_input)

    def _complete(self, pass_input: PassInput) -> PassInput:
        """Adds any drafts. If the pass may be too large for a graph, it also marks its rows."""
        extended = self.denoiser.extend(pass_input)
        if extended.prompt_tokens or extended.ids.size > MOST_TOKENS:
            return extended._replace(read=self.denoiser.rows_to_read(extended))
        return extended

    def _defer(self, pass_input: PassInput) -> Pass:
        """Returns a CPU pass, which runs only when it is waited for.

        A CPU has no work to overlap, and this way the text of one pass never waits for the next.
        """
        extended = self._complete(pass_input)
        spans = self.lanes.launched(pass_input)
        plan = self.denoiser.begin(spans)
        extras = self.extras.plan(plan) if plan else None
        seconds = 0.0

        def run() -> Ints:
            nonlocal seconds
            started = time.perf_counter()
            hidden = self.forward(extended)
            if plan is not None:
                self._sampler.sample(hidden, plan, extras)
            seconds = time.perf_counter() - started
            blocks = self._sampler.blocks(plan)
            return self.denoiser.finish(plan, blocks.copy()) if plan else blocks

        return Pass(spans, plan, extras, run, lambda: seconds * 1e3)
