"""The engine's default sizes and memory formulas. No torch, so that the console can use them."""

import math

from inference.config import CacheConfig, EngineConfig
from inference.errors import InvalidInput
from inference.models.shapes import Shape, tensor_shapes
from inference.models.spec import ModelSpec

MEMORY_FRACTION = EngineConfig.memory_fraction
LEAST_PAGE_SIZE = 32
MAX_RUNNING_REQUESTS = {"cuda": 256, "cpu": 32}
# The plain kernels take seconds over a longer pass on a CPU, and gigabytes for its attention.
TUNED_PASS_TOKENS, PLAIN_PASS_TOKENS = 8192, 2048
# Rows of logits held at once. The plain sampler keeps several int64 copies of them.
TUNED_HEAD_ROWS, PLAIN_HEAD_ROWS = 2048, 128
ROUTERS = (".gate.weight", ".router.proj.weight")  # never in FP8
SCALE_BYTES = 4  # for each row of an FP8 matrix
CPU_POOL_TOKENS = 65536
CPU_POOL_SHARE = 0.25  # of the free memory, at most


def default_running(spec: ModelSpec, device_type: str) -> int:
    """Returns how many requests run at once. Where blocks are not cached, they fit one pass."""
    most = MAX_RUNNING_REQUESTS[device_type]
    return min(most, TUNED_PASS_TOKENS // spec.block_size) if spec.token_causal else most


def page_size_for(cache: CacheConfig, block_size: int) -> int:
    """Returns the tokens in a page. Raises InvalidInput if the cache cannot hold such blocks."""
    size = cache.page_size or -(-LEAST_PAGE_SIZE // block_size) * block_size
    if size % block_size:
        reason = f"must be a multiple of the block size, {block_size}, not {size}"
        raise InvalidInput("page_size", reason)
    if cache.device_tokens is not None and cache.device_tokens < size:
        raise InvalidInput(
            "device_tokens", f"must hold a page of {size}, not {cache.device_tokens}"
        )
    return size


def weight_bytes(spec: ModelSpec, itemsize: int, fp8: bool, keeps_fp8: bool = False) -> int:
    """`fp8` quantises the matrices, and `keeps_fp8` leaves a checkpoint's own FP8 ones so."""
    in_layers = fp8 or (keeps_fp8 and spec.published_in_fp8)

    def is_fp8(name: str, shape: Shape) -> bool:
        if ".layers." in name:
            return in_layers and len(shape) > 1 and not name.endswith(ROUTERS)
        return fp8 and name.endswith("_head.weight")

    def size(name: str, shape: Shape) -> int:
        *rows, columns = shape
        return math.prod(rows) * (
            columns + SCALE_BYTES if is_fp8(name, shape) else columns * itemsize
        )

    return sum(size(name, shape) for name, shape in tensor_shapes(spec).items())


def gpu_budget(total: int, free: int, fraction: float, held: int = 0) -> int:
    """Returns the GPU bytes that an engine which already holds `held` may still take."""
    return max(0, int(min(fraction * total - held, free - gpu_margin(total, fraction))))


def gpu_margin(total: int, fraction: float = MEMORY_FRACTION) -> int:
    """Returns the bytes to leave free on a shared GPU: half of what `fraction` leaves, to 2 GiB."""
    return int(min((1 - fraction) * total / 2, 2 << 30))
