"""Each newer network at its published widths, on the tuned path with graphs."""

import gc

import pytest
import torch

from inference.bench import synthetic
from inference.bench.workloads import random_prompts
from inference.config import CacheConfig, Decoding
from inference.execution import startup
from inference.execution.sizing import PLAIN_HEAD_ROWS
from tests.inference.execution.test_gpu import open_engine

pytestmark = pytest.mark.gpu

SMALL = {
    "context_length": 2048,
    "max_running_requests": 1,
    "max_pass_tokens": 512,
    "cache": CacheConfig(device_tokens=4096),
}


def first_logits(name, layers, **settings):
    """The logits of the first denoising pass after a prompt that is longer than any window."""
    gc.collect()  # the last network refers to itself
    engine, network = open_engine(name, layers, **SMALL | settings)
    head, seen = network.logits, []

    def recording(hidden):
        logits = head(hidden)
        seen.append(logits[:PLAIN_HEAD_ROWS, : network.spec.vocab_size].float().clone())
        return logits

    network.logits = recording
    with engine:
        [prompt] = random_prompts(engine, 1, 1120, 0)
        # The bias gives every run the same first token, where that is chosen before the block.
        decoding = Decoding(
            max_new_tokens=1 + network.spec.seeded,
            steps=1,
            seed=0,
            ignore_eos=True,
            logit_bias={2000: 100},
        )
        [result] = engine.generate([prompt], decoding)
    print(f"{name} {settings}: {result.denoise_steps_ms} ms")
    return seen[int(network.spec.seeded)]


@pytest.mark.parametrize(
    ("name", "layers"),
    [("LLaDA2.2-mini", 2), ("Nemotron-Labs-Diffusion-8B", 2), ("diffusiongemma-26B-A4B-it", 6)],
)
def test_tuned_logits_are_about_as_close_to_float32_as_plain_bfloat16_ones(
    monkeypatch, name, layers
):
    # Every pass is padded to one graph, so that few kernels are compiled.
    monkeypatch.setattr(startup, "graph_sizes", lambda unit, most: [1024 // unit])
    # With the benchmark's sharp attention, rounding alone changes DiffusionGemma's logits wholly.
    monkeypatch.setattr(synthetic, "QK_NORM_GAIN", 1.0)
    exact = first_logits(name, layers, dtype="float32")
    plain, tuned = (
        torch.median((first_logits(name, layers, **own) - exact).norm(dim=1) / exact.norm(dim=1))
        for own in ({"kernels": "reference"}, {})
    )
    print(f"{name}: plain bfloat16 {plain:.4f}, tuned {tuned:.4f}")
    assert tuned <= 1.5 * plain < 0.3
