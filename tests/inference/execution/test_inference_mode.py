"""A program may call an engine inside torch's inference mode, outside it, or both in turn."""

import pytest
import torch

from inference.config import Decoding
from tests.inference.driving import answer, prompt
from tests.inference.test_goldens import tiers

DECODING = Decoding(max_new_tokens=8, steps=2, seed=0, ignore_eos=True)


@pytest.mark.parametrize("family", ["sdar", "nemotron", "diffusion_gemma"])
def test_what_was_done_in_inference_mode_goes_on_outside_it(make_engine, tmp_path, family):
    def ask(engine):
        return answer(engine.generate([prompt(40)], DECODING)[0])

    expected = ask(make_engine(family))
    with torch.inference_mode():
        engine = make_engine(family, cache=tiers(32, tmp_path))
        assert ask(engine) == expected
    assert ask(engine) == expected
    with torch.inference_mode():
        assert engine.resize_pool(1024)
    assert ask(engine) == expected
