"""In a large pass, the last layer leaves out the rows that predict nothing."""

import pytest

from inference.config import CacheConfig, Decoding
from inference.execution import runner
from tests.inference.driving import prompt, tiny_engine
from tests.inference.test_goldens import GROUPS, run_and_compare


@pytest.fixture(autouse=True)
def every_pass_is_large(monkeypatch):
    monkeypatch.setattr(runner, "MOST_TOKENS", 0)


@pytest.mark.parametrize("max_drafts", [0, 3])
@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_golden_matches(make_engine, family, size, cases, max_drafts):
    cache = CacheConfig(page_size=size, device_tokens=2048)
    run_and_compare(make_engine(family, block_size=size, cache=cache, max_drafts=max_drafts), cases)


@pytest.mark.parametrize(
    ("algorithm", "rows"), [("threshold", [7]), ("joint_threshold", [4, 5, 6, 7])]
)
def test_only_blanks_go_on_unless_tokens_may_be_edited(algorithm, rows):
    """Each prompt fills one block and most of the next. The pass's last block is always whole."""
    with tiny_engine("sdar", block_size=4) as engine:
        layers, seen = engine._runner.layers, []
        forward = layers.forward
        layers.forward = lambda given: seen.append(given.read.tolist()) or forward(given)
        engine.generate([prompt(7), prompt(7, 1)], Decoding(algorithm=algorithm, max_new_tokens=1))
    assert seen[0] == [*rows, 12, 13, 14, 15]
