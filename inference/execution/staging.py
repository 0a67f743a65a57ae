"""Uploads small arrays to the device through one pinned buffer, in one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kernels.suite import Kernels

MOST_PLANS = 256  # that are remembered
ALIGNMENT = 4  # words; Triton compiles a kernel again for a pointer that is not 16-byte aligned


def _aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


class Places(NamedTuple):
    """Where arrays of certain shapes lie in both buffers."""

    on_host: list[NDArray[Any]]
    on_device: list[Tensor]
    copied: tuple[Tensor, Tensor]  # to, from


class Staging:
    """A pinned buffer that grows as needed, and is rewritten only once the device has read it."""

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self._device, self._copy = device, kernels.copy
        self._host = self._packed = torch.empty(0, dtype=torch.int32)
        self._read = torch.cuda.Event() if device.type == "cuda" else None
        self._plans: dict[object, Places] = {}

    def put(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Returns the arrays as device tensors: floats as float32, and all else as int32.

        The next call overwrites them, after the work that has been queued by then.
        """
        if self._read is not None:
            self._read.synchronize()
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(arrays)
        for target, array in zip(plan.on_host, arrays, strict=True):
            target[...] = array
        self._copy(*plan.copied)
        if self._read is not None:
            self._read.record()
        return plan.on_device

    def _plan(self, arrays: Sequence[NDArray[Any]]) -> Places:
        total = sum(_aligned(array.size) for array in arrays)
        if total >= len(self._host):
            pinned = self._read is not None
            self._host = torch.empty(2 * total + 1, dtype=torch.int32, pin_memory=pinned)
            self._packed = torch.empty_like(self._host, device=self._device)
            self._plans.clear()
        if len(self._plans) == MOST_PLANS:
            self._plans.clear()
        return _lay_out(arrays, self._host, self._packed)


def pinned_places(arrays: Sequence[NDArray[Any]], device: torch.device) -> Places:
    """Makes zeroed buffers for arrays like these. They never move, as a graph's inputs must not."""
    words = sum(_aligned(array.size) for array in arrays)
    host = torch.zeros(words, dtype=torch.int32, pin_memory=True)
    return _lay_out(arrays, host, torch.zeros_like(host, device=device))


def _lay_out(arrays: Sequence[NDArray[Any]], host: Tensor, device: Tensor) -> Places:
    """Gives each array an aligned place in two int32 buffers. Floats are float32 there."""
    on_host, on_device, start = [], [], 0
    words, floats = host.numpy(), device.view(torch.float32)
    for array in arrays:
        own = slice(start, start + array.size)
        on_host.append(words[own].view(_type(array)).reshape(array.shape))
        part = (floats if array.dtype.kind == "f" else device)[own]
        on_device.append(part if array.ndim == 1 else part.view(array.shape))
        start += _aligned(array.size)
    return Places(on_host, on_device, (device[:start], host[:start]))


def _type(array: NDArray[Any]) -> type[np.generic]:
    return np.float32 if array.dtype.kind == "f" else np.int32
