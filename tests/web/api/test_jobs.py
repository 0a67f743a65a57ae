import json
import re
import shutil

import pytest

from tests.goldens import golden
from tests.paths import CHECKPOINTS
from tests.stack.clients import LONG, TINY, wait_for

CASES = golden(TINY.name)["cases"]
VOCAB_SIZE, CONTEXT = 288, 4096


def options_of(case):
    settings = dict(case["settings"])
    del settings["block_size"]
    return {"max_tokens": settings.pop("max_new_tokens"), **settings}


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def test_a_job_is_accepted_queued_and_then_answered(api):
    case = CASES[0]
    response = api.post("/api/jobs", json={"model": "tiny", "prompt": "Water", **options_of(case)})
    assert response.status_code == 202
    queued = response.json()
    assert (queued["status"], queued["text"], queued["finish_reason"]) == ("queued", "", None)
    assert response.headers["Location"] == f"/api/jobs/{queued['id']}"

    job = api.wait(queued)
    assert (job["status"], job["text"], job["error"]) == ("succeeded", case["output_text"], None)
    assert job["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 21,
        "total_tokens": 24,
        "cached_tokens": 0,
    }
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]


def test_text_ids_and_messages_give_the_golden_answers_in_one_batch(api):
    submitted = []
    for case in (case for case in CASES if case["settings"]["block_size"] == 4):
        forms = [{"prompt": case["prompt_text"]}, {"prompt": case["prompt_ids"]}]
        if "messages" in case:
            forms.append({name: case[name] for name in ("messages", "chat_template_kwargs")})
        submitted += [(case, api.submit(**form, **options_of(case))) for form in forms]
    assert any("messages" in case for case, _ in submitted)
    for case, job in submitted:
        job = api.wait(job)
        assert job["output_ids"] == case["output_ids"], case["name"]
        assert job["finish_reason"] == case["finish_reason"]
        assert job["receipt"]["denoise_passes"] == case["denoise_passes"]


def test_samples_differ_and_the_seed_fixed_at_submit_repeats_one(api):
    submitted = [api.submit(temperature=1, max_tokens=16) for _ in range(8)]
    texts = [api.wait(job)["text"] for job in submitted]
    assert len(set(texts)) > 1
    assert api.run(**submitted[3]["options"])["text"] == texts[3]


def test_a_stop_string_ends_the_answer_before_it(api):
    case = CASES[0]
    job = api.run(**options_of(case), stop=">uu")
    assert (job["text"], job["finish_reason"]) == (case["output_text"].split(">uu")[0], "stop")


BAD_FIELDS = [
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": [VOCAB_SIZE]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": ["a", "b"]}, "prompt"),
    ({"prompt": 7}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": "a\0b"}, "prompt"),
    ({"prompt": "a\ud800b"}, "prompt"),
    ({"messages": [{"role": "user", "content": "both"}]}, "prompt"),
    ({"prompt": None, "messages": []}, "messages"),
    ({"prompt": None, "messages": [{"role": "user"}]}, "messages[0].content"),
    ({"prompt": None, "messages": [{"role": "user", "content": "\0"}]}, "messages[0].content"),
    ({"prompt": None, "messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"prompt": None, "messages": [{"role": "user", "content": "?" * CONTEXT}]}, "messages"),
    ({"chat_template_kwargs": {}}, "chat_template_kwargs"),
    ({"model": 5}, "model"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": "8"}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"seed": 2**63}, "seed"),
    ({"stop": [""]}, "stop"),
    ({"stop": 5}, "stop"),
    ({"stop": ["\0"]}, "stop[0]"),
    ({"stop_ids": [VOCAB_SIZE]}, "stop_ids"),
    ({"algorithm": "magic"}, "algorithm"),
    ({"priority": 10**6}, "priority"),
    ({"timeout": 0}, "timeout"),
    ({"timeout": 1e300}, "timeout"),
    ({"cache_salt": "\udfff"}, "cache_salt"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"mirostat": 2}, "mirostat"),
    ({"logprobs": True}, "logprobs"),
    ({"\0": 1}, "\ufffd"),
]


def test_each_bad_field_gets_a_400_that_names_it_while_other_jobs_run_on(api):
    bystander = {"max_tokens": 400, "ignore_eos": True, "threshold": 1}
    alone = api.run(**bystander)
    running = api.wait(api.submit(**bystander), "running", "succeeded")
    for fields, param in BAD_FIELDS:
        body = json.dumps({"model": "tiny", "prompt": "Water", **fields})
        error = error_of(api.post("/api/jobs", content=body), 400)
        assert error["param"] == param, fields
        assert error["message"].startswith(f"{param}: ")
    assert api.wait(running)["output_ids"] == alone["output_ids"]
    assert api.ok("GET", "/api/jobs", limit=1)["data"][0]["id"] == running["id"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000], ids=len
)
def test_a_body_that_is_not_a_json_object_gets_a_400(api, body):
    assert error_of(api.post("/api/jobs", content=body), 400)["param"] == "body"


def test_a_huge_body_gets_a_413(api):
    response = api.post("/api/jobs", json={"model": "tiny", "prompt": "a" * 9 * 2**20})
    assert error_of(response, 413)["code"] == "body_too_large"


def test_one_token_over_the_context_is_refused_with_both_sizes(api):
    body = {"model": "tiny", "prompt": [5] * (CONTEXT - 7), "max_tokens": 8}
    error = error_of(api.post("/api/jobs", json=body), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "max_tokens")
    assert {str(CONTEXT + 1), str(CONTEXT)} <= set(re.findall(r"\d+", error["message"]))
    job = api.run(prompt=body["prompt"], max_tokens=7, ignore_eos=True)
    assert job["usage"]["total_tokens"] == CONTEXT


def test_a_job_that_could_never_fit_the_pool_is_refused_with_its_size(api, add_model):
    body = {"model": add_model(cache={"device_tokens": 64}), "prompt": [5] * 60, "max_tokens": 8}
    assert "KV pool holds 64" in error_of(api.post("/api/jobs", json=body), 400)["message"]


def test_the_worker_checks_prompts_when_web_cannot_read_the_model(api, add_model, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "sdar", tmp_path / "model")
    model = add_model(source=str(folder))
    shutil.rmtree(folder)
    # Web may have read it ahead. It reads a new version again, while the engine stays loaded.
    api.ok("PATCH", f"/api/policies/{model}", {"eviction_policy": "fifo"})
    assert api.run(model, **options_of(CASES[0]))["text"] == CASES[0]["output_text"]
    job = api.wait(api.submit(model, max_tokens=CONTEXT))
    assert (job["status"], job["error"]["code"]) == ("failed", "context_length_exceeded")
    body = {"model": model, "prompt": "Water", "max_tokens": CONTEXT, "stream": True}
    assert error_of(api.post("/v1/completions", json=body), 400)["code"] == job["error"]["code"]
    assert api.post("/v1/completions", json=body | {"max_tokens": 4}).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/api/jobs/0", 404),
        ("GET", f"/api/jobs/{10**30}", 404),
        ("POST", f"/api/jobs/{10**30}/cancel", 404),
        ("GET", "/api/jobs/abc", 404),
        ("POST", "/api/nothing", 404),
        ("PUT", "/api/jobs", 405),
        ("GET", "/api/jobs?status=sleepy", 400),
        ("GET", "/api/jobs?limit=0", 400),
        ("GET", "/api/jobs?model=%00", 400),
        ("GET", "/api/models/a%00", 400),
    ],
)
def test_every_other_error_has_the_same_shape(api, method, path, status):
    assert error_of(api.request(method, path), status)["type"] == "invalid_request_error"


def test_an_unknown_model_gets_a_404_that_names_it(api):
    error = error_of(api.post("/api/jobs", json={"model": "gpt", "prompt": "a"}), 404)
    assert (error["code"], error["param"]) == ("model_not_found", "model")


def test_jobs_are_listed_newest_first_in_pages_and_by_filter(new_client):
    client = new_client()
    ids = [client.run()["id"] for _ in range(3)]
    cancelled = client.cancel(client.submit(**LONG))

    def listed(**params):
        page = client.ok("GET", "/api/jobs", **params)
        return [job["id"] for job in page["data"]], page["has_more"]

    assert listed(limit=2) == ([cancelled["id"], ids[2]], True)
    assert listed(limit=2, after=ids[2]) == ([ids[1], ids[0]], False)
    assert listed(status="cancelled", model="tiny") == ([cancelled["id"]], False)
    assert listed(model="starter") == ([], False)


def test_a_time_may_have_any_offset_and_one_past_the_calendar_is_refused(api):
    odd, beyond = "2201-07-23T23:35:15+20:11", "9999-12-31T23:00:00-20:00"
    for path in ("/api/jobs", "/api/audit"):
        assert api.ok("GET", path, since=odd)["data"] == []
        assert api.get(path, params={"until": beyond}).json()["error"]["param"] == "until"
    key = api.ok("POST", "/api/keys", {"name": "odd", "expires_at": odd})
    assert key["expires_at"] == "2201-07-23T03:24:15Z"


def test_cancelling_stops_the_engine_and_keeps_the_text_so_far(api):
    def passes():
        return api.model("tiny")["engines"][0]["stats"]["passes"]

    job = api.wait(api.submit(**LONG), "running")
    before = passes()
    wait_for(passes, lambda now: now > before + 20)
    assert api.cancel(job)["status"] == "cancelled"
    job = wait_for(lambda: api.job(job), lambda job: job["receipt"])
    assert (job["status"], job["finish_reason"]) == ("cancelled", "cancelled")
    assert 0 < job["usage"]["completion_tokens"] < LONG["max_tokens"]


def test_cancelling_a_finished_job_changes_nothing(api):
    job = api.run()
    assert api.cancel(job) == job


def test_the_engine_ends_a_job_at_its_deadline(api):
    # One that is still queued at its deadline may be failed without reaching an engine.
    job = wait_for(lambda: api.wait(api.submit(**LONG, timeout=0.5)), lambda job: job["attempt"])
    assert (job["status"], job["finish_reason"]) == ("failed", "deadline")
    assert job["error"]["code"] == "deadline_exceeded"
    assert job["receipt"]["denoise_passes"] < LONG["max_tokens"]


def test_the_performance_dump_is_filled_in_and_the_same_by_every_route(api, console):
    job = api.run(**options_of(CASES[0]))
    dump = api.ok("GET", f"/api/jobs/{job['id']}/perf_dump")
    assert dump == console.get(f"/appliance/job/{job['id']}/perf_dump/").json()
    assert dump["request_id"] == str(job["id"])
    assert {step["name"]: step["duration_ms"] for step in dump["steps"]} == job["receipt"][
        "time_ms"
    ]
    steps = dump["denoise_steps_ms"]
    assert [step["step"] for step in steps] == list(range(CASES[0]["denoise_passes"]))
    assert all(step["duration_ms"] > 0 for step in steps)
    for name in ("before_forward", "after_forward"):
        assert dump["memory_checkpoints"][name]["peak_reserved_mb"] > 0


def test_a_job_that_never_ran_has_no_performance_dump(api, add_model):
    job = api.submit(add_model(workers=["absent"], wait=False))
    assert error_of(api.get(f"/api/jobs/{job['id']}/perf_dump"), 409)["code"] == "no_perf_dump"
