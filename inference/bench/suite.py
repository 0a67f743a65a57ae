"""Runs the chosen workloads on one model, loading its weights once."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from inference.bench import cache, workloads
from inference.bench.constraints import measure_constraints, with_tokenizer
from inference.bench.limit import (
    Ceilings,
    experts_reached,
    limit_tokens_per_s,
    pass_limit_seconds,
)
from inference.bench.profile import profile_passes
from inference.bench.speculation import measure_cost
from inference.bench.synthetic import SHAPES, synthetic_model, write_checkpoint
from inference.bench.workloads import Figures
from inference.config import CacheConfig, EngineConfig
from inference.engine import Engine
from inference.execution.loader import Model, load_model
from inference.execution.memory import collect_and_freeze

Table = tuple[str, list[Figures]]
ON_ONE_ENGINE = {
    "throughput",
    "modes",
    "first_block",
    "full_load",
    "repeats",
    "profile",
    "constraints",
}


@dataclass(frozen=True)
class Sizes:
    requests: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    long_prompt_tokens: int
    least_requests: int  # rounds are repeated until this many have run
    cache: cache.Sizes
    rounds: int | None = None  # if set, exactly so many instead


FULL = Sizes((1, 16, 64), 512, 256, 8192, 8, cache.FULL)
SMALL = Sizes((1, 4), 64, 32, 256, 2, cache.SMALL)


def open_model(config: EngineConfig, checkpoint_dir: Path | None) -> Model:
    if str(config.model) not in {shape.stem for shape in SHAPES.glob("*.json")}:
        return load_model(config)
    if checkpoint_dir is None:
        return synthetic_model(config)
    return load_model(replace(config, model=write_checkpoint(config, checkpoint_dir)))


def run_workloads(
    config: EngineConfig,
    model: Model,
    chosen: Collection[str],
    sizes: Sizes,
    ceilings: Ceilings,
    storage_dir: Path | None,
) -> Iterator[Table]:
    reached = {}
    if "throughput" in chosen:
        reached = experts_reached(config, model, list(sizes.requests), sizes.prompt_tokens)
    if ON_ONE_ENGINE & set(chosen):
        spelling = with_tokenizer(model) if "constraints" in chosen else model
        with warm_engine(config, spelling) as engine:
            engine.checkpoint = model.checkpoint  # the other workloads run as they do alone
            if "throughput" in chosen:
                rows = [_rate(engine, sizes, count) for count in sizes.requests]
                for row in rows:
                    row |= _against_limit(row, config, model, sizes, ceilings, reached)
                yield "throughput", rows
            yield from _on_one_engine(engine, chosen, sizes)
            if "constraints" in chosen:
                engine.checkpoint = spelling.checkpoint
                count, passes = max(sizes.requests), sizes.new_tokens // 4
                yield "constraints", measure_constraints(engine, count, sizes.prompt_tokens, passes)
    if "drafts" in chosen:
        repeats = sizes.requests, sizes.rounds or 3
        yield "drafts", measure_cost(config, model, sizes.prompt_tokens, *repeats)
    if "cache" in chosen:

        def make_engine(tiers: CacheConfig) -> Engine:
            own = replace(config, cache=tiers, max_running_requests=sizes.cache.chats)
            return warm_engine(own, model)

        figures = cache.measure_tiers(make_engine, sizes.cache, storage_dir)
        yield "cache", [{"measure": k, "value": v} for k, v in figures.pop("summary").items()]
        yield "cache_details", [figures]


def _on_one_engine(engine: Engine, chosen: Collection[str], sizes: Sizes) -> Iterator[Table]:
    if "modes" in chosen:
        count = sorted(sizes.requests)[len(sizes.requests) // 2]
        modes = {"greedy": workloads.GREEDY, "sampled": workloads.SAMPLED}
        modes["editing"] = workloads.EDITING
        lengths = sizes.prompt_tokens, sizes.new_tokens // 2
        rows = [
            {"mode": name} | workloads.throughput(engine, count, *lengths, 1, decoding)
            for name, decoding in modes.items()
        ]
        yield "modes", rows
    if "first_block" in chosen:
        yield "first_block", [workloads.first_block(engine, sizes.long_prompt_tokens, 9)]
    if "full_load" in chosen:
        yield "full_load", [workloads.full_load(engine, sizes.prompt_tokens)]
    if "repeats" in chosen:
        lengths = sizes.prompt_tokens // 4, sizes.new_tokens // 4
        yield "repeats", [workloads.repeats(engine, engine.max_running_requests, *lengths)]
    if "profile" in chosen:
        yield "profile", [profile_passes(engine, n, sizes.prompt_tokens) for n in sizes.requests]


def warm_engine(config: EngineConfig, model: Model) -> Engine:
    engine = Engine(config, model=model)
    collect_and_freeze()  # as a worker does
    return engine


def _rate(engine: Engine, sizes: Sizes, requests: int) -> Figures:
    rounds = sizes.rounds or max(3, sizes.least_requests // requests)
    return workloads.throughput(engine, requests, sizes.prompt_tokens, sizes.new_tokens, rounds)


def _against_limit(
    row: Figures,
    config: EngineConfig,
    model: Model,
    sizes: Sizes,
    ceilings: Ceilings,
    reached: dict[int, float],
) -> Figures:
    requests = row["requests"]
    load = {
        "kv_itemsize": 1 if config.kv_dtype == "fp8" else model.decoder.dtype.itemsize,
        "requests": requests,
        "experts": reached[requests],
    }
    limit = limit_tokens_per_s(
        model,
        ceilings,
        prompt_tokens=sizes.prompt_tokens,
        new_tokens=sizes.new_tokens,
        tokens_per_pass=row["tokens_per_pass"],
        **load,
    )
    context = sizes.prompt_tokens + sizes.new_tokens / 2
    return {
        "limit_pass_ms": pass_limit_seconds(model, ceilings, context=context, **load) * 1e3,
        "limit_tokens_per_s": limit,
        "share_of_limit": row["tokens_per_s"] / limit,
    }
