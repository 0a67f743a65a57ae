"""Prepares a loaded model for serving: chooses sizes, warms up, and allocates the KV pool."""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from inference.config import EngineConfig
from inference.errors import CapacityError
from inference.execution.attention import PROMPT_TOKENS
from inference.execution.cuda_graphs import graph_sizes
from inference.execution.denoisers import choose_denoiser
from inference.execution.layers import Layers, MirroredLayers
from inference.execution.loader import Model
from inference.execution.memory import gib
from inference.execution.runner import Runner
from inference.execution.sizing import (
    CPU_POOL_SHARE,
    CPU_POOL_TOKENS,
    PLAIN_PASS_TOKENS,
    TUNED_PASS_TOKENS,
    default_running,
    page_size_for,
)
from inference.execution.warmup import warm_up
from inference.models.location import Progress
from inference.results import LoadProgress
from inference.scheduling.lanes import Lanes
from inference.scheduling.token_lanes import TokenLanes

# Given the bytes of the weights and working memory, returns the most tokens that the pool may hold.
PoolLimit = Callable[[int], int | None]


class Setup:
    """Builds and warms up a runner, and gives it a KV pool at the start or after a resize."""

    def __init__(self, config: EngineConfig, model: Model, progress: Progress | None) -> None:
        decoder, spec = model.decoder, model.decoder.spec
        self._config, self._model, device = config, model, decoder.device
        self.page_size = page_size_for(config.cache, spec.unit)
        running = config.max_running_requests or default_running(spec, device.type)
        self.max_pass_tokens = config.max_pass_tokens or (
            TUNED_PASS_TOKENS if model.tuned else PLAIN_PASS_TOKENS
        )
        lanes = (TokenLanes if spec.token_causal else Lanes)(running, spec, self.page_size)
        given = config, model, self.page_size, lanes.page_table
        self.layers = layers = (
            MirroredLayers(*given, model.group) if model.group else Layers(*given)
        )
        self.token_bytes = layers.page_bytes // self.page_size
        denoising = choose_denoiser(config, decoder, lanes)
        self.runner = Runner(decoder, lanes, layers, denoising, model.tuned, self.max_pass_tokens)
        self._sizes = []
        if config.cuda_graphs and layers.can_capture:
            most_blocks = 2 * running * lanes.span + PROMPT_TOKENS // spec.unit
            self._sizes = graph_sizes(spec.unit, most_blocks)
            if not spec.seeded:  # only the end of a prompt is ever less than a block
                self._sizes = [size for size in self._sizes if size >= lanes.span]

        self._report(progress, 0)
        self.warm_up = None
        if device.type == "cuda":
            with layers.on_stream():
                self.warm_up = warm_up(decoder, self.runner, self.max_pass_tokens)
        # Eager passes and graphs each keep working memory of their own.
        self._working = 2 * self.warm_up.peak_bytes if self.warm_up else 0
        self.fixed_bytes = decoder.nbytes + self._working

    def make_pool(self, most_tokens: int | None, progress: Progress | None = None) -> Tensor:
        """Allocates the pool that the settings ask for, and captures the graphs that use it."""
        layers, room = self.layers, self.layers.room() - self._working
        slots = _pool_slots(self._config, self._model, layers.page_bytes, self.page_size, room)
        if most_tokens is not None:
            slots = min(slots, max(most_tokens // self.page_size, 1))
        with layers.on_stream():
            pool = layers.make_pool(slots)
            self._report(progress, 1)
            if self._sizes:
                self.runner.capture(self._sizes, lambda done: self._report(progress, done + 1))
        return pool

    def _report(self, progress: Progress | None, done: int) -> None:
        if progress:
            progress(LoadProgress("warm_up", done, len(self._sizes) + 1))


def storage_namespace(config: EngineConfig, model: Model, pool: Tensor) -> str:
    """Describes everything that decides the bytes of a page, besides its tokens."""
    quantized = config.weight_dtype == "fp8"
    return json.dumps(
        {
            "weights": model.checkpoint.fingerprint(),
            "dtype": str(model.decoder.dtype),
            "weight_dtype": "published"
            if model.kept_fp8 and not quantized
            else config.weight_dtype,
            "kv_dtype": str(pool.dtype),
            "block_size": model.decoder.spec.unit,
            "page_shape": pool.shape[1:],
        }
        | ({"invariant_on": _arithmetic(model)} if model.invariant else {})
    )


def _arithmetic(model: Model) -> list[object]:
    """Names what decides an invariant model's rounding. It reads no page rounded otherwise."""
    device = model.decoder.device
    cpu = torch.backends.cpu.get_cpu_capability()
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return [chip, model.tuned, model.hopper, str(torch.__version__)]


def _pool_slots(
    config: EngineConfig, model: Model, page_bytes: int, page_size: int, room: int
) -> int:
    device, asked = model.decoder.device, config.cache.device_tokens
    fitting = max(0, room // page_bytes)
    if asked is None and device.type == "cpu":
        wanted = max(
            CPU_POOL_TOKENS,
            (spec := model.decoder.spec).context_length + spec.block_size - spec.unit,
        )
        slots = min(-(-wanted // page_size), int(fitting * CPU_POOL_SHARE))
    else:
        slots = fitting if asked is None else asked // page_size
    if not 0 < slots <= fitting:
        tokens = max(slots, 1) * page_size
        raise CapacityError(
            f"a KV pool of {tokens} tokens needs {gib(max(slots, 1) * page_bytes)}, but {device} "
            f"has {gib(max(room, 0))} left for it ({fitting * page_size} tokens); "
            "lower device_tokens or raise memory_fraction"
        )
    return slots
