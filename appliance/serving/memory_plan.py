"""Plans how a worker's models share its GPU and RAM. The console uses it too, so no torch."""

import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from appliance.models import ModelConfig
from inference.execution import sizing
from inference.models.sharding import shard_spec
from inference.models.spec import ModelSpec
from inference.parallel.devices import gpu_indices

GIB = 2**30
LEAST_POOL_TOKENS = 2048
# A model as small as the starter encodes so quickly that a large cache would gain it nothing.
SMALL_WEIGHT_BYTES, SMALL_POOL_BYTES = GIB, 2 * GIB
# Of the machine's memory, for all host tiers. A worker on the CPU keeps its pools there too.
HOST_SHARE, CPU_HOST_SHARE = 0.6, 0.25
HOST_RATIO, SMALL_HOST_RATIO = 4, 2  # the most host tokens for each token of the pool


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What one model needs on one worker. With several ranks, the sizes are those of each."""

    name: str
    weights: int  # bytes, as is the working memory of its passes
    working: int
    token_bytes: int
    context: int
    least: int  # tokens of KV pool, without which it cannot load
    most: int
    reserved: bool  # someone set its size, so it gets `most` before the others grow
    host_tokens: int
    grows_host: bool
    ranks: int = 1

    @property
    def is_small(self) -> bool:
        return self.weights < SMALL_WEIGHT_BYTES

    @property
    def host_token_bytes(self) -> int:
        return self.token_bytes * self.ranks

    def bytes_with(self, pool_tokens: int) -> int:
        return self.weights + self.working + pool_tokens * self.token_bytes


def demand_of(model: ModelConfig, spec: ModelSpec, memory_bytes: int, *, gpu: bool) -> Demand:
    """Returns what a model will need. The working memory is a guess until it is measured."""
    spec = shard_spec(spec, model.tensor_parallel)
    weights, per_token = weight_bytes(model, spec, gpu=gpu), token_bytes(model, spec, gpu=gpu)
    working = _working_bytes(model, spec) if gpu else 0
    least, most = min(LEAST_POOL_TOKENS, spec.context_length), sys.maxsize
    if tokens := model.policy.device_tokens:
        least = most = tokens
    elif not model.shares_memory:
        most = int(model.memory_fraction * memory_bytes - weights - working) // per_token
    elif not gpu:
        most = max(sizing.CPU_POOL_TOKENS, spec.context_length)
    elif weights < SMALL_WEIGHT_BYTES:
        most = max(SMALL_POOL_BYTES // per_token, least)
    return Demand(
        name=model.name,
        weights=weights,
        working=working,
        token_bytes=per_token,
        context=spec.context_length,
        least=least,
        most=max(most, least),
        reserved=bool(tokens) or not model.shares_memory,
        host_tokens=model.policy.host_tokens,
        grows_host=model.policy.grow_host,
        ranks=model.tensor_parallel,
    )


def lack_of_gpus(model: ModelConfig, device: str) -> str | None:
    """Says so if a worker's device has fewer GPUs than the model has ranks."""
    ranks, gpus = model.tensor_parallel, len(gpu_indices(device))
    if device == "cpu" or ranks <= gpus:
        return None
    return (
        f"It is shared by {ranks} GPUs, but this worker has {gpus}: "
        f"start `up` with --gpus-per-worker {ranks}, or a worker whose --device lists as many"
    )


def least_bytes(demands: Sequence[Demand]) -> int:
    return sum(demand.bytes_with(demand.least) for demand in demands)


def share_gpu(demands: Sequence[Demand], total: int, usable: int) -> list[int]:
    """Returns each model's pool in tokens, on a card of `total` bytes with `usable` free.

    Sizes that someone set come first. Then the others grow to the same number of tokens: until
    each holds a whole context, and then until the card's share is used.
    """
    pools = [demand.least for demand in demands]
    stages: list[tuple[Callable[[Demand], int], int]] = [
        (lambda demand: demand.most if demand.reserved else 0, usable),
        (lambda demand: min(demand.context, demand.most), usable),
        (lambda demand: demand.most, min(int(sizing.MEMORY_FRACTION * total), usable)),
    ]
    for cap, budget in stages:
        pools = _raise_level(demands, pools, [cap(demand) for demand in demands], budget)
    return pools


def share_host(
    demands: Sequence[Demand], pools: Sequence[int], ram: int, *, gpu: bool
) -> list[int]:
    """Returns each model's host tier in tokens, out of this worker's share of the RAM."""
    pairs = list(zip(demands, pools, strict=True))
    room = ram * (HOST_SHARE if gpu else CPU_HOST_SHARE)
    room -= sum(d.host_tokens * d.host_token_bytes for d in demands if not d.grows_host)
    ratio = room / max(sum(pool * d.host_token_bytes for d, pool in pairs if d.grows_host), 1)
    # It mirrors the pool, so a tier that is no larger would only take memory.
    ratio = ratio if ratio > 1 else 0
    return [
        max(d.host_tokens, int(pool * min(ratio, SMALL_HOST_RATIO if d.is_small else HOST_RATIO)))
        if d.grows_host
        else d.host_tokens
        for d, pool in pairs
    ]


def describe_holders(demands: Sequence[Demand]) -> str:
    """Returns the models' names, each with the least memory that it can run in."""
    return ", ".join(
        f"{d.name} ({d.bytes_with(d.least) / GIB:.1f} GiB"
        f"{', by its own settings' if d.reserved else ' at least'})"
        for d in demands
    )


def weight_bytes(model: ModelConfig, spec: ModelSpec, *, gpu: bool) -> int:
    itemsize, fp8 = _itemsize(model, gpu), model.weight_dtype == "fp8"
    fast_fp8 = gpu and itemsize == 2 and model.kernels != "reference"
    return sizing.weight_bytes(spec, itemsize, fp8, keeps_fp8=fp8 or fast_fp8)


def token_bytes(model: ModelConfig, spec: ModelSpec, *, gpu: bool) -> int:
    itemsize = 1 if model.kv_dtype == "fp8" else _itemsize(model, gpu)
    return spec.kv_values * itemsize


def _raise_level(
    demands: Sequence[Demand], pools: list[int], caps: list[int], budget: int
) -> list[int]:
    """Raises every pool to the highest common level that the budget allows, up to its cap."""

    def at(level: int) -> list[int]:
        return [max(pool, min(level, cap)) for pool, cap in zip(pools, caps, strict=True)]

    def cost(level: int) -> int:
        return sum(map(Demand.bytes_with, demands, at(level)))

    return at(bisect_right(range(2**31), budget, key=cost) - 1)


def _itemsize(model: ModelConfig, gpu: bool) -> int:
    return {"float32": 4, "bfloat16": 2}.get(model.dtype, 2 if gpu else 4)


def _working_bytes(model: ModelConfig, spec: ModelSpec) -> int:
    """Estimates the largest pass's logits or activations, doubled for its CUDA graph's copy."""
    positions = (
        model.max_running_requests or sizing.default_running(spec, "cuda")
    ) * spec.block_size
    tokens = 2 * positions + (model.max_pass_tokens or sizing.TUNED_PASS_TOKENS)
    width = 3 * spec.inner
    if spec.routing:
        width = max(width, spec.routing.top_k * (spec.hidden + spec.routing.inner))
    largest = max(sizing.TUNED_HEAD_ROWS * spec.vocab_size, tokens * (width + 4 * spec.hidden))
    return 2 * largest * _itemsize(model, True)
