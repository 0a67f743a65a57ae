import pytest
import torch

from inference.config import Decoding
from inference.execution.warmup import warm_up
from tests.inference.driving import assert_idle


@pytest.mark.parametrize("family", ["sdar", "llada2_2", "nemotron", "diffusion_gemma"])
def test_a_warm_up_changes_no_answer(make_engine, monkeypatch, family):
    """An engine warms up only on a GPU, so here the test does it, with nothing to measure."""
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    cold, warm = (make_engine(family, max_running_requests=3, max_pass_tokens=64) for _ in range(2))
    assert warm_up(warm._runner.layers._network, warm._runner, 64).prompt_tokens >= 32
    assert_idle(warm)
    decoding = Decoding(max_new_tokens=8, steps=2, seed=0, ignore_eos=True)
    [expected], [result] = (engine.generate([[5, 6, 7]], decoding) for engine in (cold, warm))
    assert result.output_ids == expected.output_ids
