"""Measures what drafts save on real weights, and what they cost at full size."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from operator import itemgetter

from inference.bench.workloads import GREEDY, Figures, for_model, random_prompts
from inference.config import CacheConfig, Decoding, EngineConfig
from inference.decoding.drafts import Budget
from inference.decoding.speculation import Speculator
from inference.engine import Engine
from inference.execution.loader import Model, load_model
from inference.execution.memory import collect_and_freeze

DRAFTS = 3
SHORT = Decoding(max_new_tokens=48)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short poem about the sea.",
    "How do I boil an egg?",
    "Explain what a computer program is.",
    "What are three good habits for sleeping well?",
    "Tell me a story about a dog.",
    "What is the difference between a lake and a river?",
    "Write a Python function that adds two numbers.",
    "Describe a day in autumn.",
    "How does a bicycle work?",
    "Write an email that asks for a day off.",
    "What should I see in Rome?",
)


def set_budget(engine: Engine, budget: Budget) -> None:
    if isinstance(denoiser := engine._runner.denoiser, Speculator):
        denoiser.budget = budget


def measure_saving(base: EngineConfig, groups: Sequence[int], rounds: int) -> list[Figures]:
    """Has the starter answer the questions in groups of each size, without drafts and with them.

    The two engines take turns, since the host's speed drifts. A row is of the median round. That
    may hold none of the budget's trials, so the rate over all rounds is given too.
    """
    cache = CacheConfig(device_tokens=4096 + 256 * max(groups))
    config = replace(base, model="starter", max_running_requests=max(4, *groups), cache=cache)
    model, rows = load_model(config), []
    with (
        Engine(replace(config, max_drafts=0), model=model) as plain,
        Engine(replace(config, max_drafts=DRAFTS), model=model) as drafting,
    ):
        collect_and_freeze()  # as a worker does
        for engine in (plain, drafting):
            engine.generate(QUESTIONS[:1], SHORT)
        for size in groups:
            turns = [(_answer(plain, size), _answer(drafting, size)) for _ in range(rounds)]
            for own in zip(*turns, strict=True):
                overall = statistics.harmonic_mean([row["tokens_per_s"] for row in own])
                median = sorted(own, key=itemgetter("tokens_per_s"))[rounds // 2]
                rows.append(median | {"overall_tokens_per_s": overall})
    return rows


def _answer(engine: Engine, together: int) -> Figures:
    tokenizer = engine.checkpoint.tokenizer
    assert tokenizer is not None
    questions = islice(cycle(QUESTIONS), max(len(QUESTIONS), together))
    prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in questions]
    engine.flush("device")
    started, results = time.perf_counter(), []
    for first in range(0, len(prompts), together):
        results += engine.generate(prompts[first : first + together], SHORT)
    seconds = time.perf_counter() - started
    forward = sum(result.forward_passes for result in results)
    return {
        "requests": together,
        "max_drafts": engine.config.max_drafts,
        "tokens": (tokens := sum(len(result.output_ids) for result in results)),
        "denoise_passes": sum(result.denoise_passes for result in results),
        "forward_passes": forward,
        "all_passes": forward + sum(result.encode_passes for result in results),
        "tokens_per_s": tokens / seconds,
    }


def measure_cost(
    config: EngineConfig, model: Model, prompt_tokens: int, groups: Sequence[int], rounds: int
) -> list[Figures]:
    """Times passes without drafts, and under two budgets. A row is of the median round.

    The open budget counts drafts as free, so one request gets as many as are allowed. The losing
    one is the model's own, but is told of no saving: the worst that real weights could do.
    """
    cache = CacheConfig(device_tokens=max(4096, 2 * prompt_tokens * max(groups)))
    small, rows = replace(config, max_running_requests=max(groups), cache=cache), []
    with (
        Engine(replace(small, max_drafts=0), model=model) as plain,
        Engine(replace(small, max_drafts=DRAFTS), model=model) as opened,
        Engine(replace(small, max_drafts=DRAFTS), model=model) as losing,
    ):
        set_budget(opened, Budget(row_cost=0, guessing_cost=0))
        if isinstance(denoiser := losing._runner.denoiser, Speculator):
            denoiser.budget.reward = lambda *_, **__: None  # type: ignore[method-assign]
        collect_and_freeze()  # as a worker does
        for size in groups:
            engines = {"none": plain, "losing": losing} | ({"open": opened} if size == 1 else {})
            turns = [
                [_time_passes(engine, size, prompt_tokens) for engine in engines.values()]
                for _ in range(1 + rounds)  # the first warms up, and spends the starting credit
            ]
            for budget, own in zip(engines, zip(*turns[1:], strict=True), strict=True):
                median = sorted(own, key=itemgetter("with_host_ms"))[rounds // 2]
                rows.append({"requests": size, "budget": budget} | median)
    return rows


def _time_passes(engine: Engine, requests: int, prompt_tokens: int) -> Figures:
    decoding = for_model(engine, replace(GREEDY, threshold=1), prompt_tokens // 4)
    engine.flush("device")
    results = engine.generate(random_prompts(engine, requests, prompt_tokens, 5 * 10**6), decoding)
    timed = sum(max(result.forward_passes - 1, 1) for result in results)
    return {
        "max_drafts": engine.config.max_drafts,
        "pass_ms": statistics.median(ms for r in results for ms in r.denoise_steps_ms if ms),
        "with_host_ms": sum(result.stage_ms["denoising"] for result in results) / timed,
        "saved_passes": sum(result.denoise_passes - result.forward_passes for result in results),
    }
