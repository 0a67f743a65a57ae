"""Small engines, and ways to drive and watch them."""

import random
from dataclasses import fields

from inference.config import CacheConfig, EngineConfig
from inference.engine import Engine
from tests.paths import CHECKPOINTS

BLOCK = 8
PAGE = 16
ORDINARY_TOKENS = 272  # the special ones follow
MOST_STEPS = 5000  # an engine that needs more is stuck


def tiny_engine(model="sdar", **settings):
    """`model` is a family or a folder; the settings are EngineConfig's and CacheConfig's."""
    defaults = {"device": "cpu", "dtype": "float32", "block_size": BLOCK, "page_size": PAGE}
    settings = defaults | {"device_tokens": 8192, "max_running_requests": 64} | settings
    cache = {f.name: settings.pop(f.name) for f in fields(CacheConfig) if f.name in settings}
    return Engine(EngineConfig(model=CHECKPOINTS / model, cache=CacheConfig(**cache), **settings))


def prompt(length, seed=0):
    rng = random.Random(f"{length} {seed}")
    return [rng.randrange(ORDINARY_TOKENS) for _ in range(length)]


def step_until(engine, condition):
    """The updates that came meanwhile."""
    updates = []
    for _ in range(MOST_STEPS):
        if condition():
            return updates
        updates += engine.step()
    raise AssertionError("the engine is stuck")


def finish(engine):
    return step_until(engine, lambda: not engine.busy)


def answer(result):
    return result.output_ids, result.text, result.finish_reason


def cold(engine, ids, decoding):
    """The result of one request, alone and with nothing cached."""
    engine.flush("device")
    [result] = engine.generate([ids], decoding)
    assert not any(result.cached_tokens.values())
    return result


def assert_idle(engine):
    engine.cache.drain()
    engine.cache.check()
    stats = engine.stats()
    assert (stats.waiting, stats.running, stats.cache["storage"]["backlog_tokens"]) == (0, 0, 0)
    for tier in (stats.cache["device"], stats.cache["host"]):
        assert (tier["pinned_tokens"], tier["used_tokens"]) == (0, tier["cached_tokens"])
