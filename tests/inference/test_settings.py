"""What the engine makes of its settings: FP8, pool sizes, and those that it must refuse."""

import pytest

from inference.config import CacheConfig, Decoding, EngineConfig
from inference.errors import CapacityError, InvalidInput
from inference.execution.loader import load_model
from inference.execution.sizing import weight_bytes
from tests.paths import CHECKPOINTS

PROMPT = list(range(5, 105))
DECODING = Decoding(max_new_tokens=12, ignore_eos=True)


def test_merged_settings_keep_both_sides_and_still_refuse_two_constraints():
    asked, defaults = Decoding(seed=0, regex="a+"), Decoding(seed=3, stop="x", top_k=5)
    assert asked.over(defaults) == Decoding(seed=0, regex="a+", stop=("x",), top_k=5)
    assert defaults == Decoding(seed=3, stop="x", top_k=5)
    with pytest.raises(InvalidInput, match="cannot be combined with regex"):
        asked.over(Decoding(choices=["a"]))


@pytest.mark.parametrize("family", ["llada2", "sdar"])
def test_fp8_weights_take_the_memory_that_was_predicted(family):
    plain, small = (
        load_model(EngineConfig(model=CHECKPOINTS / family, device="cpu", weight_dtype=kind))
        for kind in ("auto", "fp8")
    )
    spec = plain.decoder.spec
    assert plain.decoder.nbytes == weight_bytes(spec, 4, fp8=False)
    assert small.decoder.nbytes < plain.decoder.nbytes
    assert small.decoder.nbytes == pytest.approx(weight_bytes(spec, 4, fp8=True), rel=0.06)


@pytest.mark.parametrize("tier", ["device", "host", "storage"])
def test_fp8_kv_comes_back_unchanged_from_every_tier(make_engine, tmp_path, tier):
    cache = CacheConfig(
        device_tokens=512,
        host_tokens=512,
        storage_url=tmp_path.as_uri(),
        prefetch_policy="wait_complete",
    )
    engine = make_engine("llada2", kv_dtype="fp8", weight_dtype="fp8", cache=cache)
    [cold] = engine.generate([PROMPT], DECODING)
    for above in {"device": [], "host": ["device"], "storage": ["device", "host"]}[tier]:
        engine.flush(above)
    [warm] = engine.generate([PROMPT], DECODING)
    assert warm.cached_tokens[tier] == 96
    assert warm.output_ids == cold.output_ids
    full = make_engine("llada2", cache=CacheConfig(device_tokens=512))
    sizes = [each.stats().cache["device"]["capacity_bytes"] for each in (engine, full)]
    assert sizes[0] * 4 == sizes[1]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"cache": CacheConfig(page_size=6)}, "page_size"),
        ({"cache": CacheConfig(device_tokens=31)}, "device_tokens"),
        ({"device": "cuda:99"}, "device"),
        ({"device": "tpu"}, "device"),
        ({"attention": "flashinfer"}, "attention"),
        ({"kv_dtype": "int4"}, "kv_dtype"),
        ({"memory_fraction": float("nan")}, "memory_fraction"),
    ],
)
def test_a_setting_that_cannot_work_is_named(make_engine, settings, field):
    with pytest.raises(InvalidInput) as refusal:
        make_engine(**settings)
    assert refusal.value.field == field


@pytest.mark.parametrize("kernels", ["tuned", "triton"])
def test_gpu_kernels_are_refused_on_a_cpu_at_load(monkeypatch, kernels):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InvalidInput, match="needs a GPU") as refusal:
        load_model(EngineConfig(model=CHECKPOINTS / "sdar", device="cpu", kernels=kernels))
    assert refusal.value.field == "kernels"


def test_a_pool_too_big_for_the_machine_is_refused_with_the_numbers(make_engine):
    with pytest.raises(CapacityError, match=r"2147483616 tokens needs 4096\.00 GiB, but cpu has"):
        make_engine(cache=CacheConfig(device_tokens=2**31 - 1))
