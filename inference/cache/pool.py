"""The bytes of both memory tiers, and the copies between them."""

import ctypes
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inference.errors import CapacityError

# A pass's small uploads share the copy engines, and get their turn between our copies.
MAX_COPY_BYTES = 16 << 20


@dataclass
class Copy:
    moved: int
    event: torch.cuda.Event | None = None
    failed: bool = False
    found: int | None = None

    def done(self) -> bool:
        return self.event is None or self.event.query()

    def cancel(self) -> None:
        """A copy that has been issued runs to its end, which is never far."""


class Pools:
    """On a GPU, host memory is pinned and each kind of copy has its own stream."""

    def __init__(self, device_pool: Tensor, host_slots: int) -> None:
        self.page_bytes = device_pool.shape[1]
        self._device = device_pool.device
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._pinned: list[weakref.finalize[[Tensor], Pools]] = []
        if device_pool.is_cuda:
            kinds = ("device", "host", "storage")
            self._streams = {kind: torch.cuda.Stream(self._device) for kind in kinds}
            torch.cuda.synchronize(self._device)  # the pool may still be being cleared
        self._tiers = {"device": device_pool, "host": self.allocate(host_slots, self.page_bytes)}

    def allocate(self, rows: int, width: int) -> Tensor:
        """uint8 [rows, width] in host memory that the device can copy to and from directly."""
        size = rows * width
        if not size:
            return torch.empty(rows, width, dtype=torch.uint8)
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise CapacityError(f"Cannot map {size / 2**30:.2f} GiB of memory: {error}") from error
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # fewer pages to fault in and pin
        tensor = torch.frombuffer(memory, dtype=torch.uint8).view(rows, width)
        if self._streams:
            # torch's own pinned allocator would round the size up to a power of two.
            with torch.cuda.device(self._device):
                status = int(_runtime().cudaHostRegister(tensor.data_ptr(), size, 0))
            if status:
                raise CapacityError(
                    f"Cannot pin {size / 2**30:.2f} GiB of host memory (CUDA error {status}). "
                    "Lower host_tokens, or raise the limit on locked memory."
                )
            self._pinned.append(weakref.finalize(self, _unpin, tensor))
        return tensor

    @torch.inference_mode()
    def copy(self, source: str, source_slots: Sequence[int], target_slots: Sequence[int]) -> Copy:
        origin = self._tiers[source]
        target = self._tiers["host" if source == "device" else "device"]
        longest = max(1, MAX_COPY_BYTES // self.page_bytes)
        stream = self._streams.get(source)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            for start, to, length in runs(source_slots, target_slots, longest):
                target[to : to + length].copy_(origin[start : start + length], non_blocking=True)
        return Copy(len(source_slots), stream.record_event() if stream else None)

    @torch.inference_mode()
    def get(self, tier: str, slot: int, out: Tensor) -> None:
        """Blocks, without the GIL. For storage threads, as is `put`."""
        self._move(self._tiers[tier][slot], out)

    @torch.inference_mode()
    def put(self, tier: str, slot: int, page: Tensor) -> None:
        self._move(page, self._tiers[tier][slot])

    def close(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
        for unpin in self._pinned:
            unpin()
        self._tiers.clear()

    def _move(self, source: Tensor, target: Tensor) -> None:
        if source.is_cuda or target.is_cuda:
            # For good: switching back would give this thread a context on the first GPU.
            torch.cuda.set_stream(self._streams["storage"])
            target.copy_(source)
        else:
            # torch would start a team of threads for each thread that calls this.
            ctypes.memmove(target.data_ptr(), source.data_ptr(), self.page_bytes)


def runs(
    sources: Sequence[int], targets: Sequence[int], longest: int
) -> Iterator[tuple[int, int, int]]:
    """(first source, first target, length) of each stretch that is contiguous on both sides."""
    start = to = length = 0
    for source, target in sorted(zip(sources, targets, strict=True)):
        if 0 < length < longest and (source, target) == (start + length, to + length):
            length += 1
            continue
        if length:
            yield start, to, length
        start, to, length = source, target, 1
    if length:
        yield start, to, length


def _runtime() -> Any:
    return torch.cuda.cudart()


def _unpin(tensor: Tensor) -> None:
    _runtime().cudaHostUnregister(tensor.data_ptr())
