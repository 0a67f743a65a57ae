"""Uploads small arrays to the device through one pinned buffer, in one copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kernels.suite import Kernels

ALIGNMENT = 4  # words; Triton compiles a kernel again for a pointer that is not 16-byte aligned


def aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


class Staging:
    """A pinned buffer that grows as needed, and is rewritten only once the device has read it."""

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self._device, self._copy = device, kernels.copy
        self._host = torch.empty(0, dtype=torch.int32)
        self._read = torch.cuda.Event() if device.type == "cuda" else None

    def put(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Returns the arrays as device tensors: floats as float32, and all else as int32."""
        if self._read is None:
            return [torch.from_numpy(array.astype(_type(array))) for array in arrays]
        self._read.synchronize()
        sizes = [aligned(array.size) for array in arrays]
        total = sum(sizes)
        if total > len(self._host):
            self._host = torch.empty(2 * total, dtype=torch.int32, pin_memory=True)
        packed = torch.empty(total, dtype=torch.int32, device=self._device)
        words = self._host.numpy()
        as_ints, as_floats = (words, packed), (words.view(np.float32), packed.view(torch.float32))
        parts, start = [], 0
        for array, size in zip(arrays, sizes, strict=True):
            on_host, on_device = as_floats if array.dtype.kind == "f" else as_ints
            on_host[start : start + array.size] = array.reshape(-1)
            part = on_device.as_strided((array.size,), (1,), start)
            parts.append(part if array.ndim == 1 else part.view(array.shape))
            start += size
        self._copy(packed, self._host[:total])
        self._read.record()
        return parts


def _type(array: NDArray[Any]) -> type[np.generic]:
    return np.float32 if array.dtype.kind == "f" else np.int32
