"""The tuned bfloat16 path as a whole, against float32 and against itself."""

from dataclasses import replace

import pytest
import torch

from inference.bench.synthetic import synthetic_model
from inference.bench.workloads import GREEDY, random_prompts
from inference.config import ATTENTIONS, CacheConfig, Decoding, EngineConfig
from inference.engine import Engine
from inference.execution.loader import load_model
from tests.goldens import STARTER_CASES

pytestmark = pytest.mark.gpu

SMALL = {"device": "cuda", "max_running_requests": 8, "cache": CacheConfig(device_tokens=16384)}


def open_engine(name, layers=3, **settings):
    config = EngineConfig(model=name, **SMALL | settings)
    model = load_model(config) if name == "starter" else synthetic_model(config, layers)
    return Engine(config, model=model), model.decoder


def first_logits(name, prompts, **settings):
    """The logits of each prompt's first pass."""
    engine, decoder = open_engine(name, **settings)
    head, seen = decoder.logits, []
    decoder.logits = lambda hidden: seen.append(head(hidden)) or seen[-1]
    # Log-probabilities keep the head out of the graphs, where nothing could record it.
    decoding = Decoding(max_new_tokens=1, algorithm="static", steps=1, logprobs=0)
    with engine:
        firsts = []
        for prompt in prompts or random_prompts(engine, 12, 300, 0):
            seen.clear()
            engine.generate([prompt], decoding)
            firsts.append(seen[0].float())
        return torch.cat(firsts)


@pytest.mark.parametrize("name", ["LLaDA2.0-mini", "SDAR-30B-A3B-Chat", "starter"])
def test_tuned_logits_are_as_close_to_float32_as_plain_bfloat16_ones(name):
    prompts = [case["prompt_ids"] for case in STARTER_CASES] if name == "starter" else None
    exact = first_logits(name, prompts, dtype="float32")

    def distance(**settings):
        logits = first_logits(name, prompts, **settings)
        return ((logits - exact).norm(dim=1) / exact.norm(dim=1)).mean().item()

    plain = distance(kernels="reference")
    tuned = {attention: distance(attention=attention) for attention in ATTENTIONS}
    tuned["other cards"] = distance(kernels="triton")
    print(f"{name}: plain bfloat16 {plain:.4f}, tuned {tuned}")
    assert max(tuned.values()) <= plain


@pytest.mark.parametrize("name", ["LLaDA2.0-mini", "SDAR-8B-Chat"])
def test_two_ranks_round_about_as_little_as_one(name):
    exact, one, two = (
        first_logits(name, None, layers=2, cuda_graphs=False, **settings)
        for settings in ({"dtype": "float32"}, {}, {"device": "cuda:0,0", "tensor_parallel": 2})
    )
    assert (two - exact).norm(dim=1).median() <= 1.5 * (one - exact).norm(dim=1).median()


@pytest.mark.parametrize("name", ["LLaDA2.0-mini", "SDAR-8B-Chat"])
def test_graphs_on_and_off_give_the_same_tokens(name):
    """Random weights amplify any rounding, so these passes have sizes that need no other sums."""
    answers = []
    for graphs in (True, False):
        engine, _ = open_engine(name, cuda_graphs=graphs)
        with engine:
            decoding = replace(GREEDY, max_new_tokens=4 * engine.limits.block_size)
            prompts = random_prompts(engine, 3, 64 - engine.limits.block_size, 0)
            answers.append([engine.generate([p], decoding)[0].output_ids for p in prompts])
    assert answers[0] == answers[1]


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_the_starter_writes_the_same_english_with_graphs_on_and_off(attention):
    prompts, texts = [case["prompt_ids"] for case in STARTER_CASES], []
    for graphs in (True, False):
        engine, _ = open_engine("starter", attention=attention, cuda_graphs=graphs)
        with engine:
            decoding = Decoding(max_new_tokens=24)
            texts.append([engine.generate([prompt], decoding)[0].text for prompt in prompts])
    print(*texts[0], sep="\n")
    assert texts[0] == texts[1]
    assert texts[0][0].startswith("The capital of France is Paris.")
