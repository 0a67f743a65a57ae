"""Captures the head and the choice of tokens as one CUDA graph for each small number of rows.

Launching their kernels one by one takes the host longer than a small model's layers take the GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.decoding.denoise import BlockRules, RowSettings
from inference.execution.cuda_graphs import record
from inference.execution.staging import pinned_places
from inference.models.network import Network

ROW_STEP, MOST_ROWS = 8, 128
Arrays = Sequence[NDArray[Any]]  # as in `SamplingPlan.arrays`
Sample = Callable[[Tensor, list[Tensor]], None]  # given the hidden states and those arrays


class _Graph:
    """One captured size. It copies its own inputs from pinned memory, so it is one launch."""

    def __init__(self, zeros: Arrays, network: Network) -> None:
        self._inputs, self._copy = pinned_places(zeros, network.device), network.kernels.copy
        self._words = self._inputs.copied[1].numpy()

    def capture(self, sample: Sample, hidden: Tensor, memory: tuple[int, int]) -> None:
        def work() -> None:
            self._copy(*self._inputs.copied)
            sample(hidden, self._inputs.on_device)

        work()  # compiles the kernels
        self._graph = record(work, memory)

    def replay(self, arrays: Arrays) -> None:
        """Pads with zeros: a greedy pick from the first hidden state, in a block with no blank."""
        self._words.fill(0)
        for target, array in zip(self._inputs.on_host, arrays, strict=True):
            target[: len(array)] = array
        self._graph.replay()


class SamplingGraphs:
    def __init__(
        self,
        sample: Sample,
        hidden: Tensor,
        network: Network,
        most_targets: int,
        memory: tuple[int, int],
    ) -> None:
        """`hidden` is where the layers' graphs leave their result."""
        self._hidden, self._graphs = hidden, list[_Graph]()
        for rows in range(MOST_ROWS, 0, -ROW_STEP):  # so that the others fit in the first's memory
            graph = _Graph(_zeros(rows, min(rows, most_targets), network.spec.block_size), network)
            graph.capture(sample, hidden, memory)
            self._graphs.insert(0, graph)
        torch.cuda.current_stream().synchronize()  # the trial runs read the pinned inputs

    def replay(self, hidden: Tensor, arrays: Arrays) -> bool:
        """Samples, unless no graph fits. The last pass must have ended."""
        rows = max(map(len, arrays))  # or targets, if there are more of those
        if fits := hidden is self._hidden and rows <= MOST_ROWS:
            self._graphs[(rows - 1) // ROW_STEP].replay(arrays)
        return fits


def _zeros(rows: int, targets: int, block_size: int) -> Arrays:
    ints, floats = np.zeros(rows, np.int32), np.zeros(rows, np.float32)
    blocks, keys = np.zeros((targets, block_size), np.int32), np.zeros((rows, 2), np.int32)
    rules = BlockRules(ints[:targets], ints[:targets], *[floats[:targets]] * 3)
    return [ints, blocks, blocks, *RowSettings(floats, ints, floats, keys), *rules]
