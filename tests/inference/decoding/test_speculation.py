"""Drafts save passes, and change nothing else."""

from itertools import islice

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inference.bench.speculation import QUESTIONS, set_budget
from inference.config import FILLING_ALGORITHMS, CacheConfig, Decoding, EngineConfig
from inference.decoding import drafts
from inference.decoding.drafts import Budget, likeliest_states
from inference.engine import Engine
from inference.execution.denoisers import MOST_GUESSING_COST
from tests.goldens import PLAIN_FAMILIES, STARTER_CASES
from tests.inference.driving import answer, assert_idle, cold, finish, prompt, tiny_engine
from tests.inference.test_goldens import (
    GROUPS,
    check_alone_together_and_warm,
    run_and_compare,
    tuned_on_gpu,
)


@pytest.fixture
def free_drafts(monkeypatch):
    """Random weights make unlikely guesses, which the budget would soon stop."""
    monkeypatch.setattr(Budget, "allows", lambda self: True)
    monkeypatch.setattr(Budget, "least_probability", lambda self, rows, requests: 0)


def outcome(result):
    return *answer(result), result.denoise_passes


@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_golden_matches_with_drafts(make_engine, free_drafts, family, size, cases):
    cache = CacheConfig(page_size=size, device_tokens=2048)
    engine = make_engine(family, block_size=size, cache=cache, max_drafts=3)
    check_alone_together_and_warm(engine, cases)
    assert_idle(engine)


def test_the_starter_needs_far_fewer_passes_under_the_budget_that_it_has_on_a_gpu():
    """On every other question of the benchmark, since each takes a CPU several seconds."""
    with Engine(EngineConfig(model="starter", device="cpu", max_drafts=3)) as engine:
        set_budget(engine, Budget(drafts.DENSE_ROW_COST, MOST_GUESSING_COST))
        chat, short = engine.checkpoint.tokenizer.encode_chat, Decoding(max_new_tokens=48)
        prompts = [chat([{"role": "user", "content": text}]) for text in QUESTIONS[::2]]
        results = [cold(engine, ids, short) for ids in prompts]
        stats = engine.stats()
        run_and_compare(engine, STARTER_CASES[3:5])
    plain = sum(result.denoise_passes for result in results)
    taken = sum(result.forward_passes for result in results)
    assert plain / taken >= 1.4
    assert (stats.denoise_passes, stats.saved_passes) == (plain, plain - taken)
    assert stats.passes == taken + sum(result.encode_passes for result in results)


WELL_GUESSED = Decoding(algorithm="sequential", temperature=0, max_new_tokens=40, ignore_eos=True)
DECODINGS = st.builds(
    Decoding,
    algorithm=st.sampled_from(FILLING_ALGORITHMS),
    max_new_tokens=st.integers(1, 20),
    steps=st.sampled_from([None, None, 2]),
    threshold=st.sampled_from([0.1, 0.95]),
    fallback=st.sampled_from(["best", "leftmost"]),
    bound=st.just(0.5),
    edit_threshold=st.sampled_from([0.2, 1.0]),
    max_post_steps=st.sampled_from([0, 1, 4]),
    sub_block_size=st.just(2),
    temperature=st.sampled_from([0, 0, 0.3]),
    seed=st.integers(0, 9),
    stop=st.sampled_from([None, ("e", "t")]),
    stop_ids=st.sampled_from([None, tuple(range(0, 256, 9))]),
)


@pytest.mark.parametrize("family", ["sdar", "llada2_1", "fast_dllm_v2", "a2d_bd3lm"])
def test_any_requests_get_the_plain_answers_in_a_pool_that_is_too_small(free_drafts, family):
    shape = {"block_size": 4, "page_size": 8}
    with (
        tiny_engine(family, **shape) as plain,
        tiny_engine(family, **shape, device_tokens=80, max_drafts=5) as engine,
    ):

        @settings(max_examples=15)
        @example([(8, WELL_GUESSED)])
        @given(st.lists(st.tuples(st.integers(1, 20), DECODINGS), min_size=1, max_size=4))
        def check(asked):
            prompts, decodings = [prompt(length) for length, _ in asked], [d for _, d in asked]
            expected = plain.generate(prompts, decodings)
            results = engine.generate(prompts, decodings)
            assert list(map(outcome, results)) == list(map(outcome, expected))
            assert_idle(engine)

        check()
        assert engine.stats().saved_passes > 0 == plain.stats().saved_passes


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_a_pass_that_confirms_a_block_also_starts_the_next(family):
    decoding = Decoding(
        algorithm="joint_threshold",
        threshold=0,
        edit_threshold=1,
        max_post_steps=4,
        temperature=0,
        max_new_tokens=32,
        ignore_eos=True,
    )
    passes = []
    for max_drafts in (0, 1):
        with tiny_engine(family, max_drafts=max_drafts) as engine:
            passes.append((outcome(cold(engine, prompt(16), decoding)), engine.stats().passes))
    (expected, plain), (actual, taken) = passes
    assert actual == expected
    assert taken == plain - 3


def test_drafts_stop_under_load_and_beside_a_request_that_they_cannot_follow(free_drafts):
    decoding = Decoding(algorithm="sequential", temperature=0, max_new_tokens=16, ignore_eos=True)
    with tiny_engine(max_drafts=3) as engine:
        crowd = engine.generate([prompt(8, seed) for seed in range(32)], decoding)
        engine.submit(prompt(8), Decoding(logprobs=1).over(decoding))
        engine.submit(prompt(8), decoding)
        finish(engine)
        assert engine.stats().saved_passes == 0
        alone = cold(engine, prompt(8), decoding)
    assert outcome(alone) == outcome(crowd[0])
    assert alone.forward_passes < alone.denoise_passes == len(alone.denoise_steps_ms)


def test_a_request_as_long_as_the_pool_or_the_context_runs_with_drafts(free_drafts):
    decoding = Decoding(algorithm="sequential", temperature=0, max_new_tokens=24, ignore_eos=True)
    with tiny_engine() as plain:
        expected = outcome(cold(plain, prompt(232), decoding))
    for limit in ({"device_tokens": 256}, {"context_length": 256}):
        with tiny_engine(max_drafts=16, **limit) as engine:
            assert outcome(cold(engine, prompt(232), decoding)) == expected


def test_guesses_come_likeliest_first():
    blanks = [(2, [(7, 0.6), (8, 0.3)]), (0, [(5, 0.75), (6, 0.25)])]
    states = islice(likeliest_states((-1, 1, -1), blanks), 4)
    assert [(round(probability, 3), *rest) for probability, *rest in states] == [
        (0.6, 1, (-1, 1, 7)),
        (0.45, 2, (5, 1, 7)),
        (0.3, 1, (-1, 1, 8)),
        (0.225, 2, (5, 1, 8)),
    ]


def spend(guessing_cost, requests, hits):
    """The share of passes with drafts, and of time that they saved. `hits` is for each request."""
    budget, drafted, saved = Budget(drafts.DENSE_ROW_COST, guessing_cost), 0, 0
    for hit in hits:
        if budget.allows():
            budget.charge(16 * requests, 8 * requests, guessers=requests)
            budget.reward(hit * requests, requests)
            drafted += 1
            saved += hit - guessing_cost * requests**0.5 - 16 * requests * drafts.DENSE_ROW_COST
    return drafted / len(hits), saved / len(hits)


@pytest.mark.parametrize("requests", [1, 8])
@pytest.mark.parametrize("guessing_cost", [0.03, MOST_GUESSING_COST])
def test_drafts_that_never_pay_cost_about_a_hundredth_of_the_time(guessing_cost, requests):
    misses = [0] * 50_000  # so many that the credit at the start hardly counts
    assert spend(guessing_cost, requests, misses)[1] == pytest.approx(-0.01, abs=0.002)


@pytest.mark.parametrize("guessing_cost", [0.03, MOST_GUESSING_COST])
def test_drafts_that_pay_on_the_whole_outlast_runs_of_misses(guessing_cost):
    assert spend(guessing_cost, 1, ([0] * 10 + [1] * 10) * 250)[0] == 1


def test_drafts_come_back_once_they_pay():
    hits = [0] * 1000 + ([0] * 10 + [1] * 10) * 200
    assert spend(MOST_GUESSING_COST, 1, hits)[0] > 0.7


def test_drafts_that_pay_for_one_request_stop_where_more_make_them_lose():
    assert spend(MOST_GUESSING_COST, 8, [0, 1] * 2500)[0] < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_drafts_are_exact_on_the_tuned_kernels(make_engine, free_drafts, graphs):
    family, size, cases = next(group.values for group in GROUPS if group.values[0] == "sdar")
    engine = make_engine(family, **tuned_on_gpu(size), cuda_graphs=graphs)
    check_alone_together_and_warm(engine, cases)
    assert engine.stats().saved_passes > 0
