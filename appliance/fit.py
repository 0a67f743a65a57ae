"""An estimate, before any weights are fetched, of whether a model fits a worker.

It follows the engine's own sums. Only the working memory of a pass is a guess: the engine
measures that at load.
"""

from dataclasses import dataclass, replace
from typing import Literal

from appliance import roots
from appliance.catalogue import CATALOGUE
from appliance.models import ModelConfig, Worker
from inference import sizing
from inference.models.checkpoint import open_checkpoint
from inference.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Sizes are bytes."""

    worker: Worker
    verdict: Literal["fits", "tight", "too large"]
    advice: str
    budget: int
    weights: int
    working: int
    token_bytes: int
    pool_tokens: int
    host: int


def read_spec(model: ModelConfig) -> ModelSpec:
    """Raises CheckpointError or InvalidInput. It may fetch the config and tokenizer from a hub."""
    entry = None if model.revision else CATALOGUE.get(model.source)
    if spec := entry and entry.spec():
        return replace(
            spec,
            block_size=model.block_size or spec.block_size,
            context_length=min(model.context_length or spec.context_length, spec.context_length),
        )
    roots.check_model(model)
    return open_checkpoint(model.engine_config(), weights=False).spec


def weight_bytes(model: ModelConfig, spec: ModelSpec, *, gpu: bool) -> int:
    return sizing.weight_bytes(spec, _itemsize(model, gpu), model.weight_dtype == "fp8")


def token_bytes(model: ModelConfig, spec: ModelSpec, *, gpu: bool) -> int:
    itemsize = 1 if model.kv_dtype == "fp8" else _itemsize(model, gpu)
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * itemsize


def estimate(model: ModelConfig, spec: ModelSpec, worker: Worker) -> Fit:
    gpu = worker.device != "cpu"
    weights, per_token = weight_bytes(model, spec, gpu=gpu), token_bytes(model, spec, gpu=gpu)
    working = _working_bytes(model, spec) if gpu else 0
    neighbours = [
        other
        for other in ModelConfig.objects.filter(enabled=True).exclude(pk=model.pk)
        if other.is_assigned_to(worker.name)
    ]
    budget = _budget(model, worker, weights + working, neighbours)
    fitting = max(0, budget - weights - working) // per_token
    pool = model.policy.device_tokens or fitting
    if not (gpu or model.policy.device_tokens):
        pool = min(
            max(sizing.CPU_POOL_TOKENS, spec.context_length), int(fitting * sizing.CPU_POOL_SHARE)
        )
    host = model.policy.host_tokens * per_token

    remedies = ["raise the memory fraction"] if model.memory_fraction < 0.9 else []
    if neighbours and gpu:
        names = ", ".join(f"{other} ({other.memory_fraction:.0%})" for other in neighbours)
        remedies.append(f"lower the share of {names}, or switch from it")
    verdict: Literal["fits", "tight", "too large"] = "too large"
    if not fitting:
        problem = "The weights leave no room for a KV pool"
        remedies += ["set the weight dtype to fp8"] if gpu and model.weight_dtype != "fp8" else []
        remedies.append("choose a smaller model or a larger worker")
    elif pool > fitting:
        problem = f"The policy asks for a pool of {pool:,} tokens, and {fitting:,} fit"
        remedies.append("lower the policy's device tokens")
    elif not gpu and host > budget - weights - pool * per_token:
        problem, remedies = "The host pool does not fit", ["lower the policy's host tokens"]
    elif pool < spec.context_length:
        verdict = "tight"
        problem = f"Jobs of over {pool:,} tokens will be refused"
        if model.policy.device_tokens:
            remedies = ["raise the policy's device tokens"]
        elif model.kv_dtype != "fp8":
            remedies.append("set the KV dtype to fp8")
    else:
        verdict, problem, remedies = "fits", "", []
    return Fit(
        worker=worker,
        verdict=verdict,
        advice=problem and f"{problem}{': ' if remedies else ''}{'; or '.join(remedies)}.",
        budget=budget,
        weights=weights,
        working=working,
        token_bytes=per_token,
        pool_tokens=pool,
        host=host,
    )


def _budget(model: ModelConfig, worker: Worker, fixed: int, neighbours: list[ModelConfig]) -> int:
    total, fraction = worker.memory_bytes, model.memory_fraction
    engines = {engine.model_id: engine for engine in worker.engines.all()}
    free = total - worker.memory_used_bytes
    if (own := engines.get(model.pk)) and own.pool_tokens:
        held = own.stats.get("cache", {}).get("device", {}).get("capacity_bytes", 0)
        free = min(total, free + fixed + held)  # a reload gives these back first
    if worker.device == "cpu":
        return int(free * fraction)
    # A neighbour that is still loading has yet to take its share.
    for other in neighbours:
        if other.pk not in engines or engines[other.pk].state == "loading":
            free -= int(other.memory_fraction * total)
    return sizing.gpu_budget(total, free, fraction)


def _itemsize(model: ModelConfig, gpu: bool) -> int:
    return {"float32": 4, "bfloat16": 2}.get(model.dtype, 2 if gpu else 4)


def _working_bytes(model: ModelConfig, spec: ModelSpec) -> int:
    """The largest pass's logits and widest activations, once for graphs and once without."""
    positions = (
        model.max_running_requests or sizing.MAX_RUNNING_REQUESTS["cuda"]
    ) * spec.block_size
    tokens = 2 * positions + (model.max_pass_tokens or sizing.TUNED_PASS_TOKENS)
    width = 3 * spec.inner
    if spec.routing:
        width = max(width, spec.routing.top_k * (spec.hidden + spec.routing.inner))
    largest = max(sizing.TUNED_HEAD_ROWS * spec.vocab_size, tokens * (width + 4 * spec.hidden))
    return 2 * largest * _itemsize(model, True)
