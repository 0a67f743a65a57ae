"""Random traffic through pools of a few pages: every request ends, with its roomy answer."""

import random
from dataclasses import replace

import pytest

from inference.cache.config import PREFETCH_POLICIES, WRITE_POLICIES
from inference.config import FILLING_ALGORITHMS, Decoding
from tests.inference.driving import (
    ORDINARY_TOKENS,
    answer,
    assert_idle,
    finish,
    prompt,
    tiny_engine,
)


def random_request(rng, room):
    """One of two prompts, cut anywhere, so that requests share pages and wait for each other's."""
    length = rng.randint(1, room - 1)
    return prompt(room, rng.randrange(2))[:length], Decoding(
        max_new_tokens=rng.choice([room - length, rng.randint(1, room - length)]),
        algorithm=rng.choice(FILLING_ALGORITHMS),
        steps=rng.choice([1, 2, 100]),
        threshold=0.5,
        edit_threshold=0.3,
        max_post_steps=rng.choice([0, 2]),
        sub_block_size=rng.choice([None, 1, 3, 200]),
        temperature=rng.choice([0, 2]),
        seed=0,
        stop_ids=rng.sample(range(ORDINARY_TOKENS), rng.choice([0, 20])),
    )


def request_with_options(rng, room, spec):
    """The same with the family's own algorithms, and with options that skip or repeat positions."""
    ids, plain = random_request(rng, room)
    options = [{}, {"presence_penalty": 1}]
    if "renoising" not in spec.algorithms:
        forced = {"regex": f"[ab]{'_' * rng.randint(1, room)}[a-z]+"}
        options += [forced, forced, forced | {"prompt_logprobs": 0}]
    own = {"algorithm": rng.choice(spec.algorithms), "steps": rng.randint(1, 3)}
    return ids[: rng.randint(1, len(ids))], replace(plain, **own, **rng.choice(options))


def scarce_settings(rng, shape, pages, folder):
    block, page = shape["block_size"], shape["page_size"]
    return {
        "device_tokens": page * pages,
        "host_tokens": page * rng.choice([0, 1, 4, 20]),
        "storage_url": rng.choice([None, folder.as_uri(), folder.as_uri()]),
        "write_policy": rng.choice(WRITE_POLICIES),
        "prefetch_policy": rng.choice(PREFETCH_POLICIES),
        "max_running_requests": rng.choice([1, 2, 8]),
        "max_pass_tokens": rng.choice([1, 2 * block, 64]),
    }


def run_traffic(rng, engine, asked):
    """Returns the requests, a few of which were cancelled, and all their updates."""
    requests, updates = [], []
    for ids, decoding in asked:
        requests.append(engine.submit(ids, decoding, priority=rng.randrange(3)))
        for _ in range(rng.choice([0, 0, 1, 4])):
            updates += engine.step()
            engine.cache.check()
        if rng.random() < 0.2:
            engine.cancel(rng.choice(requests).id)
    updates += finish(engine)
    assert_idle(engine)
    return requests, updates


def assert_roomy_answers(shape, asked, requests, updates):
    with tiny_engine(**shape, device_tokens=400 * shape["page_size"]) as engine:
        expected = engine.generate(*zip(*asked, strict=True))
    for request, roomy in zip(requests, expected, strict=True):
        result, news = request.result, [u for u in updates if u.request_id == request.id]
        assert [update.result for update in news if update.result] == [result]
        assert "".join(update.text for update in news) == result.text
        if result.finish_reason == "cancelled":
            assert result.output_ids == roomy.output_ids[: len(result.output_ids)]
        else:
            assert (answer(result), result.denoise_passes) == (answer(roomy), roomy.denoise_passes)


@pytest.mark.parametrize("seed", range(25, 60))
def test_no_traffic_stalls_a_small_pool_or_changes_an_answer(seed, tmp_path):
    rng = random.Random(seed)
    block = rng.choice([1, 2, 3, 4])
    page = block * rng.choice([1, 2])
    shape = {"model": rng.choice(["sdar", "fast_dllm_v2"]), "block_size": block, "page_size": page}
    scarce = scarce_settings(rng, shape, rng.randint(2, 6), tmp_path)
    asked = [random_request(rng, min(scarce["device_tokens"], 24)) for _ in range(12)]
    with tiny_engine(**shape, **scarce) as engine:
        assert_roomy_answers(shape, asked, *run_traffic(rng, engine, asked))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("family", "block"),
    [("sdar", 2), ("fast_dllm_v2", 4), ("llada2_2", 8), ("nemotron", 4), ("diffusion_gemma", 4)],
)
def test_nor_does_traffic_with_drafts_grammars_and_each_familys_algorithms(
    family, block, seed, tmp_path
):
    pytest.importorskip("llguidance")
    rng = random.Random(f"{family} {seed}")
    shape = {"model": family, "block_size": block, "page_size": 8}
    scarce = scarce_settings(rng, shape, 7, tmp_path)
    scarce |= {"max_running_requests": 8, "max_pass_tokens": 2 * block, "max_drafts": 3}
    with tiny_engine(**shape, **scarce) as engine:
        asked = [request_with_options(rng, 48, engine.checkpoint.spec) for _ in range(10)]
        assert_roomy_answers(shape, asked, *run_traffic(rng, engine, asked))
