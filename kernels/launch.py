"""Helpers that the Triton kernels share for launching and for uploading their inputs."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ASSUMED_PROCESSORS = 8  # under Triton's interpreter


@cache
def chained(device: torch.device) -> dict[str, Any]:
    """Returns options that let a kernel start while earlier ones run (Hopper and later).

    A whole chain of such kernels may be under way at once. Each must call `begin` before it writes,
    or reads anything that one of them writes. Weights and a pass's layout can be read before.
    """
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def begin(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def fetch(addresses: tl.tensor, size: tl.constexpr) -> None:
    """Starts to bring `size` bytes from each address into L2. Only for a chained kernel."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses, tl.full(addresses.shape, size, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return ASSUMED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def _shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return 1 << 20
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def stages_that_fit(wanted: int, stage_bytes: int, device: torch.device, held: int = 0) -> int:
    """Returns how many of the wanted pipeline stages fit in shared memory.

    Pipelines are tuned on an H100. Other cards, and float32, have room for fewer stages.
    """
    return max(1, min(wanted, (_shared_memory(device) - held - 2048) // stage_bytes))


def power_of_two(n: int, least: int = 1) -> int:
    return max(least, 1 << (n - 1).bit_length())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@triton.jit(do_not_specialize=["size"])
def _copy(target: tl.tensor, source: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < size), at < size)


def copy(target: Tensor, source: Tensor) -> None:
    """Copies from pinned memory with a kernel, which never queues behind a copy of KV pages."""
    _copy[(ceil_div(len(source), 512),)](target, source, len(source), BLOCK=512)
