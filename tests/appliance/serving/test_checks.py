"""Settings that no worker could load are refused when they are saved."""

import json

import pytest

from appliance.manifest.apply import apply_manifest
from appliance.manifest.schema import read_manifest
from appliance.models import CachePolicy, ModelConfig
from inference.errors import InvalidInput
from tests.stack.clients import TINY, wait_for
from web.console.ui.components import url_of

IDLE = {"workers": ["absent"], "wait": False}
NEMOTRON, GEMMA = "nvidia/Nemotron-Labs-Diffusion-8B", "google/diffusiongemma-26B-A4B-it"


def refusal(response):
    assert response.status_code in (400, 409), response.text
    return response.json()["error"]["message"]


def apply(**sections):
    return apply_manifest(read_manifest(json.dumps({"version": 1, **sections}).encode()))


@pytest.mark.parametrize(
    ("section", "change", "reason"),
    [
        ("policies", {"page_size": 30}, "multiple of the block size, 4, not 30, for the model"),
        ("policies", {"device_tokens": 31}, "must hold a page of 32"),
        ("models", {"block_size": 5}, "must be a multiple of the block size, 5, not 32"),
        ("models", {"context_length": 10**6}, "exceeds the 4096"),
        ("models", {"source": "JetLM/SDAR-8B-Chat", "context_length": 10**7}, "exceeds the"),
        ("models", {"revision": "main"}, "applies only to a hub id"),
        ("models", {"decoding": {"stop_ids": [10**6]}}, "outside the vocabulary"),
        ("models", {"attention": "triton", "kernels": "reference"}, "needs the tuned kernels"),
    ],
)
def test_a_setting_that_would_fail_the_load_changes_nothing(
    api, add_model, section, change, reason
):
    path = f"/api/{section}/{add_model(cache={'page_size': 32}, **IDLE)}"
    before = api.ok("GET", path)
    assert reason in refusal(api.patch(path, json=change))
    assert api.ok("GET", path) == before


@pytest.mark.parametrize("cache", [{}, {"page_size": 32}])
@pytest.mark.parametrize(
    ("model", "field", "value", "reason"),
    [
        ({}, "tensor_parallel", 3, "3 ranks cannot share"),
        ({"source": GEMMA}, "tensor_parallel", 2, "is not offered"),
        ({"source": NEMOTRON}, "deterministic", True, "is not offered"),
        ({"source": NEMOTRON}, "attention", "flashinfer", "FlashInfer cannot run"),
        ({"kernels": "tuned", "dtype": "float32"}, "attention", "flashinfer", "needs bfloat16"),
        ({"source": "inclusionAI/LLaDA2.2-mini"}, "block_size", 8, "routes together"),
        ({}, "decoding", {"algorithm": "renoising"}, "was not trained for renoising"),
        ({"source": GEMMA}, "decoding", {"steps": 5000}, "at most 1000"),
    ],
)
def test_what_a_model_does_not_offer_is_refused_under_the_settings_own_name(
    api, add_model, cache, model, field, value, reason
):
    path = f"/api/models/{add_model(cache=cache, **model, **IDLE)}"
    before, response = api.ok("GET", path), api.patch(path, json={field: value})
    assert reason in refusal(response)
    assert response.json()["error"]["param"] == field
    assert api.ok("GET", path) == before


@pytest.mark.parametrize(
    "change", [{"kernels": "triton"}, {"dtype": "float32", "deterministic": True}]
)
def test_the_triton_attention_is_accepted_wherever_a_gpu_would_use_tuned_kernels(
    api, add_model, change
):
    path, change = f"/api/models/{add_model(**IDLE)}", change | {"attention": "triton"}
    assert api.ok("PATCH", path, change).items() >= change.items()


def test_two_models_on_one_worker_cannot_publish_events_at_one_address(api, add_model):
    first = add_model(cache={"events_endpoint": "5599"}, **IDLE)
    second = add_model(**IDLE)
    change = {"events_endpoint": "tcp://localhost:5599"}
    assert f"taken by {first}" in refusal(api.patch(f"/api/policies/{second}", json=change))
    api.ok("PATCH", f"/api/models/{second}", {"workers": ["elsewhere"]})
    api.ok("PATCH", f"/api/policies/{second}", change)


def test_the_console_shows_the_reason_beside_the_field_and_in_the_estimate(console, add_model):
    model = ModelConfig.objects.get(name=add_model(**IDLE))
    page = console.send_form(url_of(model.policy), page_size=30, host_tokens=12345)
    assert "Must be a multiple of the block size, 4, not 30" in page.text
    assert 'value="12345"' in page.text
    assert CachePolicy.objects.get(name=model.name).version == 1

    CachePolicy.objects.filter(name=model.name).update(page_size=30)
    assert "cannot load with these settings" in console.get(f"/estimate/{model.pk}/").text


def test_a_faulty_model_from_before_can_be_renamed_and_unloaded_but_not_loaded(api, add_model):
    name = add_model(**IDLE)
    CachePolicy.objects.filter(name=name).update(page_size=30)
    api.ok("PATCH", f"/api/policies/{name}", {"eviction_policy": "lfu"})
    api.ok("PATCH", f"/api/models/{name}", {"name": "faulty"})
    api.ok("PATCH", "/api/models/faulty", {"name": name, "enabled": False})
    assert "page size" in refusal(api.post(f"/api/models/{name}/load"))
    assert "page size" in refusal(api.post(f"/api/models/{name}/estimate"))
    assert "page size" in refusal(api.post("/api/models/tiny/switch", json={"to": name}))
    assert api.model("tiny")["enabled"]


def test_a_manifest_is_checked_as_a_whole_and_cannot_stop_a_working_model(api, add_model):
    name = add_model(cache={"page_size": 32}, **IDLE)
    policy = {"name": name, "page_size": 30}
    model = {"name": name, "policy": name, "source": str(TINY), "workers": ["absent"]}
    with pytest.raises(InvalidInput, match="multiple of the block size"):
        apply(policies=[policy])
    assert len(apply(policies=[policy], models=[model | {"block_size": 5}])) == 2

    api.ok("DELETE", f"/api/models/{name}")
    created, warning = apply(models=[model])
    assert created.startswith("create") and "cannot load" in warning


def test_a_key_cannot_be_made_already_expired(api, console):
    body = {"name": "late", "expires_at": "2020-01-01T00:00:00Z"}
    assert "in the past" in refusal(api.post("/api/keys", json=body))
    pk = api.ok("POST", "/api/keys", {"name": "on time"})["id"]
    for path in ("/appliance/apikey/add/", f"/appliance/apikey/{pk}/change/"):
        page = console.send_form(path, name="late", expires_at_0="2020-01-01", expires_at_1="00:00")
        assert "Is in the past" in page.text
    assert "late" not in [key["name"] for key in api.ok("GET", "/api/keys")["data"]]


def test_a_switch_to_a_model_that_then_fails_brings_the_old_one_back(api, add_model, tmp_path):
    old, new = add_model(), add_model(source=str(tmp_path / "absent"), enabled=False, wait=False)
    api.ok("POST", f"/api/models/{old}/switch", {"to": new})
    wait_for(lambda: api.model(old)["enabled"])
    assert api.run(old)["status"] == "succeeded"
    assert "neither a folder" in api.wait_failed(new)
    assert refusal(api.post(f"/api/models/{old}/switch", json={"to": new}))
    assert api.model(old)["enabled"]


def test_a_switch_is_called_off_by_deleting_the_new_model_only_until_that_has_loaded(
    api, add_model
):
    old, new = add_model(**IDLE), add_model(enabled=False, wait=False)
    api.ok("POST", f"/api/models/{old}/switch", {"to": new})
    api.ok("DELETE", f"/api/models/{new}")
    assert api.ok("PATCH", f"/api/models/{old}", {"workers": ["main"]})["enabled"]

    new = add_model(enabled=False, wait=False)
    api.ok("POST", f"/api/models/{old}/switch", {"to": new})
    wait_for(ModelConfig.objects.filter(name=new, replaces=None).exists)
    api.ok("DELETE", f"/api/models/{new}")
    assert not api.model(old)["enabled"]
