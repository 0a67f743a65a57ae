"""The engine against results recorded from the model makers' own code."""

import pytest

from inference.config import CacheConfig, Decoding, EngineConfig
from inference.engine import Engine
from tests.goldens import FAMILIES, STARTER_CASES, golden
from tests.inference.driving import assert_idle

LOOP_SEED = 0  # with it, insert_delete leaves each loop by the position that the recording did


def cases_by_block_size(family):
    recorded = golden(family)
    groups = {}
    for case in recorded.get("absolute_grid_cases", recorded["cases"]):
        if case["settings"].get("draw") != "recorded":  # test_renoising.py feeds those draws in
            groups.setdefault(case["settings"]["block_size"], []).append(case)
    return groups


GROUPS = [
    pytest.param(family, size, cases, id=f"{family}-{size}")
    for family in FAMILIES
    for size, cases in cases_by_block_size(family).items()
]


def decoding(case):
    settings = case.get("settings", {"max_new_tokens": case.get("max_new_tokens")})
    settings = {key: value for key, value in settings.items() if key != "block_size"}
    return Decoding(**{"seed": LOOP_SEED} | settings)


def run_and_compare(engine, cases):
    results = engine.generate([case["prompt_ids"] for case in cases], list(map(decoding, cases)))
    return compare(results, cases)


def compare(results, cases):
    for result, case in zip(results, cases, strict=True):
        assert result.output_ids == case["output_ids"]
        assert result.text == case["output_text"]
        assert result.finish_reason == case["finish_reason"]
        assert result.denoise_passes == case["denoise_passes"]
    return results


def check_alone_together_and_warm(engine, cases):
    for case in cases:
        engine.flush("device")
        [result] = run_and_compare(engine, [case])
        assert result.cached_tokens["device"] == 0
    engine.flush("device")
    run_and_compare(engine, cases)

    spec = engine.checkpoint.spec
    for result in run_and_compare(engine, cases):
        whole_pages = (result.prompt_tokens - (spec.shifted or spec.seeded)) // engine.page_size
        assert result.cached_tokens["device"] == whole_pages * engine.page_size
    assert engine.stats().cache["device"]["used_tokens"] > 0


def tiers(size, folder):
    return CacheConfig(
        page_size=size,
        device_tokens=2048,
        host_tokens=2048,
        storage_url=f"file://{folder}",
        write_policy="write_through",
        prefetch_policy="wait_complete",
    )


def check_every_tier(engine, cases):
    run_and_compare(engine, cases)
    for tier, above in (("host", ["device"]), ("storage", ["device", "host"])):
        for flushed in above:
            engine.flush(flushed)
        assert sum(result.cached_tokens[tier] for result in run_and_compare(engine, cases)) > 0
    assert_idle(engine)


def tuned_on_gpu(size):
    return {
        "device": "cuda",
        "kernels": "tuned",
        "block_size": size,
        "max_running_requests": 8,
        "max_pass_tokens": 256,
        "cache": CacheConfig(page_size=size, device_tokens=2048),
    }


@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_case_matches_alone_together_and_from_a_warm_cache(make_engine, family, size, cases):
    cache = CacheConfig(page_size=size, device_tokens=2048)
    check_alone_together_and_warm(make_engine(family, block_size=size, cache=cache), cases)


@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_case_matches_with_prompts_in_small_chunks(make_engine, family, size, cases):
    run_and_compare(make_engine(family, block_size=size, max_pass_tokens=2 * size), cases)


@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_case_matches_when_it_is_preempted_again_and_again(make_engine, family, size, cases):
    engine = make_engine(family, block_size=size, cache=CacheConfig(page_size=size))
    requests = [engine.submit(case["prompt_ids"], decoding(case)) for case in cases]
    while engine.busy:
        for _ in range(3):
            engine.step()
        assert engine.resize_pool(1024)
    assert any(request.preemptions for request in requests)
    compare([request.result for request in requests], cases)
    assert_idle(engine)


@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_case_matches_from_host_memory_and_from_storage(
    make_engine, tmp_path, family, size, cases
):
    check_every_tier(make_engine(family, block_size=size, cache=tiers(size, tmp_path)), cases)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize(("family", "size", "cases"), GROUPS)
def test_every_case_matches_on_the_tuned_kernels(make_engine, family, size, cases, graphs):
    engine = make_engine(family, **tuned_on_gpu(size), cuda_graphs=graphs)
    check_alone_together_and_warm(engine, cases)


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("sdar_moe", "tuned", {"algorithm": "static"}),
        ("nemotron", "triton", {"algorithm": "static"}),
        ("diffusion_gemma", "tuned", {"draw": "argmax"}),
    ],
)
def test_the_tuned_kernels_fill_a_block_as_the_plain_ones_do(make_engine, family, name, options):
    """One pass is all that Triton's interpreter has time for."""
    settings = {"device": "auto", "max_running_requests": 1, "max_pass_tokens": 16}
    [tuned], [plain] = (
        make_engine(family, kernels=kernels, block_size=4, **settings).generate(
            [[5, 6, 7, 8]], Decoding(max_new_tokens=4, steps=1, seed=0, **options)
        )
        for kernels in (name, "reference")
    )
    assert len(plain.output_ids) == 4
    assert tuned.output_ids == plain.output_ids


def test_the_starter_matches_alone_together_and_from_a_warm_cache():
    cache = CacheConfig(page_size=8, device_tokens=2048)
    with Engine(EngineConfig(model="starter", device="cpu", cache=cache)) as engine:
        check_alone_together_and_warm(engine, STARTER_CASES)
