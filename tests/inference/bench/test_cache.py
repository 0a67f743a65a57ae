from dataclasses import replace

from inference.bench.cache import SMALL, measure_tiers
from inference.engine import Engine
from tests.inference.cache.support import PAGE, engine_config, hits


def test_the_benchmark_times_the_tier_that_it_says(tmp_path):
    def make_engine(cache):
        return Engine(replace(engine_config(), cache=cache))

    figures = measure_tiers(make_engine, SMALL, tmp_path)
    pages = SMALL.document_tokens // PAGE
    assert figures["off"]["first_block"]["cached_tokens"] == hits()
    assert figures["off"]["documents"]["cached_tokens"] == hits()
    assert figures["host"]["first_block"]["cached_tokens"] == hits(host=pages)
    assert figures["host"]["documents"]["cached_tokens"] == hits(host=12 * pages)
    assert figures["folder"]["first_block_uncached"]["cached_tokens"] == hits(storage=pages)
    assert not list(tmp_path.iterdir())
