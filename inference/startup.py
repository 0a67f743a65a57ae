"""From a loaded model to a warm runner with a KV pool: sizes, trial passes and graphs."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.config import EngineConfig
from inference.errors import CapacityError, InvalidInput
from inference.graphs import graph_sizes
from inference.lanes import Lanes
from inference.loading import Model
from inference.memory import available_bytes, gib, keep_freed_memory
from inference.models.location import Progress
from inference.rehearsal import rehearse
from inference.results import LoadProgress
from inference.routes import PROMPT_TOKENS, choose_attention
from inference.runner import Runner
from inference.sizing import (
    CPU_POOL_SHARE,
    CPU_POOL_TOKENS,
    LEAST_PAGE_SIZE,
    MAX_RUNNING_REQUESTS,
    PLAIN_PASS_TOKENS,
    TUNED_PASS_TOKENS,
)
from kernels.linear import FP8


@dataclass(frozen=True)
class Setup:
    runner: Runner
    pool: Tensor
    max_pass_tokens: int

    @property
    def page_size(self) -> int:
        return self.pool.shape[-2]


def start(config: EngineConfig, model: Model, progress: Progress | None) -> Setup:
    decoder, spec = model.decoder, model.decoder.spec
    device, page_size = decoder.device, _page_size(config, spec.block_size)
    running = config.max_running_requests or MAX_RUNNING_REQUESTS[device.type]
    pass_tokens = config.max_pass_tokens or (
        TUNED_PASS_TOKENS if model.tuned else PLAIN_PASS_TOKENS
    )
    page_shape = spec.layers, 2, spec.kv_heads, page_size, spec.head_dim
    kv_dtype = FP8 if config.kv_dtype == "fp8" else decoder.dtype
    page = torch.empty(1, *page_shape, dtype=kv_dtype, device=device)

    if device.type == "cpu":
        keep_freed_memory()
    lanes = Lanes(running, spec, page_size)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        attention = choose_attention(config.attention, model, page[:, 0])
    runner = Runner(decoder, lanes, attention, model.tuned)
    sizes = []
    if config.cuda_graphs and device.type == "cuda" and attention.in_graphs:
        sizes = graph_sizes(spec.block_size, 2 * running + PROMPT_TOKENS // spec.block_size)

    def report(done: int) -> None:
        if progress:
            progress(LoadProgress("warm_up", done, len(sizes) + 1))

    report(0)
    with runner.on_stream():
        runner.use_pool(page)
        working = rehearse(decoder, runner, pass_tokens) if device.type == "cuda" else 0
        slots = _pool_slots(config, model, page.nbytes, page_size, working)
        pool = torch.empty(slots, *page_shape, dtype=kv_dtype, device=device)
        runner.use_pool(pool)
        report(1)
        if sizes:
            runner.capture(sizes, lambda done: report(done + 1))
    return Setup(runner, pool, pass_tokens)


def storage_namespace(config: EngineConfig, model: Model, pool: Tensor) -> str:
    """All that decides the bytes of a page, besides its tokens."""
    return json.dumps(
        {
            "weights": model.checkpoint.fingerprint(),
            "dtype": str(model.decoder.dtype),
            "weight_dtype": config.weight_dtype,
            "kv_dtype": str(pool.dtype),
            "block_size": model.decoder.spec.block_size,
            "page_shape": pool.shape[1:],
        }
    )


def _page_size(config: EngineConfig, block_size: int) -> int:
    size = config.cache.page_size or -(-LEAST_PAGE_SIZE // block_size) * block_size
    if size % block_size:
        reason = f"must be a multiple of the block size, {block_size}, not {size}"
        raise InvalidInput("page_size", reason)
    return size


def _pool_slots(
    config: EngineConfig, model: Model, page_bytes: int, page_size: int, working: int
) -> int:
    device, asked = model.decoder.device, config.cache.device_tokens
    # Eager passes and graphs each keep working memory of their own.
    room = available_bytes(device, config.memory_fraction, model.decoder.nbytes) - 2 * working
    fitting = max(0, room // page_bytes)
    if asked is None and device.type == "cpu":
        wanted = max(CPU_POOL_TOKENS, model.decoder.spec.context_length)
        slots = min(-(-wanted // page_size), int(fitting * CPU_POOL_SHARE))
    else:
        slots = fitting if asked is None else asked // page_size
    if asked is not None and not slots:
        raise InvalidInput("device_tokens", f"must hold a page of {page_size}, not {asked}")
    if not 0 < slots <= fitting:
        tokens = max(slots, 1) * page_size
        raise CapacityError(
            f"a KV pool of {tokens} tokens needs {gib(max(slots, 1) * page_bytes)}, but {device} "
            f"has {gib(max(room, 0))} left for it ({fitting * page_size} tokens); "
            "lower device_tokens or raise memory_fraction"
        )
    return slots
