import pytest

from inference.config import CacheConfig, EngineConfig
from inference.engine import Engine
from tests.paths import CHECKPOINTS

pytest.register_assert_rewrite(
    "tests.inference.driving", "tests.inference.cache.support", "tests.inference.cache.simulated"
)


@pytest.fixture
def make_engine():
    """Engines over the tiny checkpoints, in float32 on the CPU, closed when the test ends."""
    engines = []

    def make(family="sdar", *, cache=None, **settings):
        config = EngineConfig(
            **{"model": CHECKPOINTS / family, "device": "cpu", "dtype": "float32"} | settings,
            cache=cache or CacheConfig(device_tokens=4096),
        )
        engines.append(Engine(config))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
