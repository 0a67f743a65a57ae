"""How models of the published sizes share a card and a machine."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.models import CachePolicy, ModelConfig, Worker
from appliance.serving.catalogue import CATALOGUE
from appliance.serving.memory_estimate import estimate, rough_gpus
from appliance.serving.memory_plan import GIB, demand_of, least_bytes, share_gpu, share_host

H100, RAM = 79 * GIB, 126 * GIB
LLADA, SDAR = "inclusionAI/LLaDA2.0-mini", "JetLM/SDAR-8B-Chat"


def demand(source, policy=None, **fields):
    policy = CachePolicy(**{"host_tokens": 16_384, "grow_host": True} | (policy or {}))
    model = ModelConfig(name=source, policy=policy, **fields)
    return demand_of(model, CATALOGUE[source].spec(), H100, gpu=True)


def starter():
    spec = replace(
        CATALOGUE[SDAR].spec(),
        attention=(replace(CATALOGUE[SDAR].spec().attention[0], kv_heads=3, head_dim=64),) * 30,
        hidden=576,
        inner=1536,
        heads=9,
        vocab_size=49_152,
        context_length=8192,
    )
    model = ModelConfig(name="starter", policy=CachePolicy(host_tokens=16_384, grow_host=True))
    return demand_of(model, spec, H100, gpu=True)


def taken(demands, pools):
    return [demand.bytes_with(pool) for demand, pool in zip(demands, pools, strict=True)]


def share(*demands):
    return share_gpu(demands, H100, H100 - 3 * GIB)


def test_the_starter_takes_a_few_gib_even_alone():
    assert taken([starter()], share(starter()))[0] < 4 * GIB


def test_two_large_models_get_as_many_tokens_each_and_together_fill_the_cards_share():
    demands = starter(), demand(LLADA), demand(SDAR)
    _, llada, sdar = pools = share(*demands)
    assert llada == sdar > 2 * demands[2].context
    assert 0.899 < sum(taken(demands, pools)) / H100 <= 0.9


def test_a_size_that_someone_set_is_kept_and_the_others_have_the_rest():
    demands = demand(SDAR, memory_fraction=0.3), demand(SDAR, {"device_tokens": 4096}), demand(SDAR)
    pools = share(*demands)
    assert round(taken(demands, pools)[0] / H100, 3) == 0.3
    assert pools[1] == 4096 < pools[2]


def test_a_large_fraction_still_leaves_the_starter_a_whole_context():
    assert share(starter(), demand(SDAR, memory_fraction=0.91))[0] == 8192


@settings(max_examples=50)
@given(st.lists(st.sampled_from([0.2, 0.5, 0.9, 1]), max_size=3), st.integers(20, 80))
def test_a_plan_never_takes_more_than_there_is(fractions, usable):
    demands = [starter(), *(demand(SDAR, memory_fraction=fraction) for fraction in fractions)]
    pools = share_gpu(demands, H100, usable * GIB)
    assert sum(taken(demands, pools)) <= max(usable * GIB, least_bytes(demands))
    assert all(d.least <= pool <= d.most for d, pool in zip(demands, pools, strict=True))


def test_the_host_tier_holds_56_long_documents_of_sdar_beside_the_starter():
    demands = starter(), demand(SDAR)
    hosts = share_host(demands, share(*demands), RAM, gpu=True)
    assert hosts[1] > 56 * (8192 + 128)
    assert sum(d.token_bytes * n for d, n in zip(demands, hosts, strict=True)) <= 0.6 * RAM


def test_a_host_tier_is_not_grown_if_it_is_fixed_or_could_not_exceed_the_pool():
    fixed = demand(SDAR, {"grow_host": False})
    assert share_host([fixed], share(fixed), RAM, gpu=True) == [16_384]
    assert share_host([demand(SDAR)], share(demand(SDAR)), RAM // 4, gpu=True) == [16_384]


def test_the_estimate_says_how_many_gpus_a_model_needs(stack):
    mini = CATALOGUE[LLADA].spec()
    flash = replace(
        mini,
        hidden=4096,
        heads=32,
        attention=mini.attention[:1] * 32,
        routing=replace(mini.routing, inner=1024, layers=frozenset(range(1, 32))),
    )

    def fit(device, **fields):
        model = ModelConfig(name="flash", policy=CachePolicy(), workers=["big"], **fields)
        worker = Worker(pk=0, name="big", device=device, memory_bytes=H100, ram_bytes=8 * RAM)
        return estimate(model, flash, worker)

    assert "share it between 4 such GPUs" in fit("cuda:0").advice
    assert "share it between 2 such GPUs" in fit("cuda:0", weight_dtype="fp8").advice
    assert "--gpus-per-worker 4" in fit("cuda:0,1", tensor_parallel=4).advice
    shared = fit("cuda:0,1,2,3", tensor_parallel=4)
    assert (shared.verdict, shared.weights // GIB) == ("fits", 49)
    assert rough_gpus(200e9, Worker(device="cuda:0", memory_bytes=H100)) == 4
