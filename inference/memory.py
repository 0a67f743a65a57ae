"""How much memory there is to give, and how much is in use."""

from pathlib import Path

import torch

from inference.cache import ram
from inference.results import Memory

MB = 1 << 20


def gib(size: float) -> str:
    return f"{size / (1 << 30):.2f} GiB"


def available_bytes(device: torch.device, fraction: float, held: int = 0) -> int:
    """What an engine that already holds `held` bytes may still take."""
    if device.type != "cuda":
        return int(ram.available_bytes() * fraction)
    with torch.cuda.device(device):
        torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Half of what the fraction leaves stays free even when others use the GPU too.
    margin = min((1 - fraction) * total / 2, 2 << 30)
    return int(min(fraction * total - held, free - margin))


class MemoryProbe:
    def __init__(self, device: torch.device, tensor_bytes: int) -> None:
        self._device, self._tensor_bytes = device, tensor_bytes
        self._peak_anon = 0

    def read(self) -> Memory:
        status = dict(
            line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines()
        )
        resident, peak, anon = (
            int(status.get(name, "0").split()[0]) << 10 for name in ("VmRSS", "VmHWM", "RssAnon")
        )
        self._peak_anon = max(self._peak_anon, anon)
        sizes = [self._tensor_bytes, resident, self._tensor_bytes, peak]
        if self._device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)
            sizes = [
                stats[kind]["all"][moment]
                for moment in ("current", "peak")
                for kind in ("allocated_bytes", "reserved_bytes")
            ]
        return Memory(*(round(size / MB, 2) for size in (*sizes, self._peak_anon)))
