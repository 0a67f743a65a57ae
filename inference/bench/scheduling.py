"""The host's share of a pass: all of a step but the network, with a tiny model on the CPU."""

import statistics
import time
from dataclasses import replace

from inference.bench.synthetic import synthetic_model
from inference.bench.workloads import GREEDY, Figures, random_prompts
from inference.config import EngineConfig
from inference.engine import Engine
from inference.results import Phase

PASSES = 64


def measure_scheduling(requests: int, block_size: int) -> Figures:
    """Small blocks are the hard case: more of them end in each pass."""
    config = EngineConfig(
        model="tiny", device="cpu", block_size=block_size, max_running_requests=requests
    )
    with Engine(config, model=synthetic_model(config)) as engine:
        running = [
            engine.submit(prompt[: 32 + number % 32], replace(GREEDY, max_new_tokens=192))
            for number, prompt in enumerate(random_prompts(engine, requests, 64, 0))
        ]
        while any(request.phase is not Phase.DENOISING for request in running):
            engine.step()
        times = []
        for _ in range(PASSES):
            before, started = engine.stats().pass_seconds, time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - started - engine.stats().pass_seconds + before)
        return {
            "requests": engine.stats().running,
            "block_size": block_size,
            "median_ms": statistics.median(times) * 1e3,
            "mean_ms": statistics.mean(times) * 1e3,
        }
