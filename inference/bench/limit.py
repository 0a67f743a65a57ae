"""Estimates the fastest that a workload could run on this device, from measured rates.

The estimate assumes that each denoising pass reads its weights and its KV once at the speed of a
plain copy, that prompts are encoded at the speed of one large matrix product, and that nothing else
takes any time.
"""

import math
import statistics
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from inference.bench.workloads import GREEDY, for_model, random_prompts
from inference.config import CacheConfig, EngineConfig
from inference.engine import Engine
from inference.execution.loader import Model
from inference.models.shapes import tensor_shapes
from inference.models.spec import ModelSpec
from kernels.experts import Mixture, route
from kernels.layout import Layout
from kernels.linear import Rows, exact


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float  # read plus written
    flops: float


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    size, side = (2 << 30, 8192) if device.type == "cuda" else (256 << 20, 1024)
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return Ceilings(
        2 * size / _seconds(lambda: target.copy_(source), device),
        2 * side**3 / _seconds(lambda: matrix @ matrix.T, device),
    )


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(4):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - started) / 4)
    return statistics.median(times)


def experts_reached(
    config: EngineConfig, model: Model, counts: list[int], prompt_tokens: int
) -> dict[int, float]:
    """Counts the routed experts that a denoising pass uses in a layer, by number of requests."""
    if model.decoder.spec.routing is None:
        return dict.fromkeys(counts, 0.0)
    size, kernels = model.decoder.spec.block_size, model.decoder.kernels
    seen: dict[int, list[int]] = {}

    def counting(x: Rows, mixture: Mixture, layout: Layout, *routed_by: Tensor) -> Tensor:
        chosen, _ = route((*routed_by, exact(x))[0], mixture)
        seen.setdefault(len(layout.lanes) * layout.block_size // size, []).append(
            len(chosen.unique())
        )
        return kernels.experts(x, mixture, layout, *routed_by)

    decoder = copy(model.decoder)
    decoder.kernels = replace(kernels, experts=counting)
    pool = CacheConfig(device_tokens=max(counts) * (prompt_tokens + 2 * size + 64))
    config = replace(config, cuda_graphs=False, cache=pool, max_running_requests=max(counts))
    reached = {}
    with Engine(config, model=replace(model, decoder=decoder)) as engine:
        for count in counts:
            seen.clear()
            for seed in range(0, 4, count):
                prompts = random_prompts(engine, count, prompt_tokens, seed)
                engine.generate(prompts, for_model(engine, GREEDY, size))
            # The fullest pass with no prompt in it.
            reached[count] = statistics.mean(seen[max(n for n in seen if n <= count)])
    return reached


def pass_limit_seconds(
    model: Model,
    ceilings: Ceilings,
    *,
    kv_itemsize: int,
    requests: int,
    context: float,
    experts: float,
) -> float:
    """Returns the time of a denoising pass's reading or of its products, whichever is longer."""
    spec = model.decoder.spec
    # A self-conditioned model also multiplies its probabilities by the embedding.
    heads = (1 + ("renoising" in spec.algorithms)) * spec.vocab_size * spec.hidden
    products = 2 * (_layer_weights_used(spec) + heads) * requests * spec.block_size
    read = _bytes_read(model, kv_itemsize, requests, context, experts)
    return max(read / ceilings.bytes_per_s, products / ceilings.flops)


def limit_tokens_per_s(
    model: Model,
    ceilings: Ceilings,
    *,
    kv_itemsize: int,
    requests: int,
    prompt_tokens: int,
    new_tokens: int,
    tokens_per_pass: float,
    experts: float,
) -> float:
    load = {"kv_itemsize": kv_itemsize, "requests": requests}
    context = prompt_tokens + new_tokens / 2
    one_pass = pass_limit_seconds(model, ceilings, context=context, experts=experts, **load)
    denoising = new_tokens / tokens_per_pass * one_pass
    used = _layer_weights_used(model.decoder.spec)
    encoding = 2 * used * requests * prompt_tokens / ceilings.flops
    return requests * new_tokens / (denoising + encoding)


def _bytes_read(
    model: Model, kv_itemsize: int, requests: int, context: float, experts: float
) -> float:
    """Returns the bytes of weights and KV in a pass that reaches `experts` in each layer."""
    decoder, spec = model.decoder, model.decoder.spec
    weights: float = decoder.nbytes - (0 if spec.tied_head else decoder.embedding.nbytes)
    for mlp in decoder.mixtures():
        one_expert = (mlp.gate_up.nbytes + mlp.down.nbytes) / mlp.down.shape[0]
        weights -= (len(mlp.router) - experts) * one_expert
    kv_values = sum(
        2 * layer.kv_heads * layer.head_dim * min(context, layer.window or context)
        for layer in spec.attention
    )
    return weights + requests * kv_values * kv_itemsize


def _layer_weights_used(spec: ModelSpec) -> int:
    """Counts the layers' weights that one token is multiplied by."""
    shapes = tensor_shapes(spec).items()
    used = sum(math.prod(shape) for name, shape in shapes if ".layers." in name)
    if routing := spec.routing:
        idle = (routing.experts - routing.top_k) * len(routing.layers)
        used -= idle * 3 * routing.inner * spec.hidden
    return used
