"""An appliance of its own, whose Postgres and Redis go away and come back."""

import pytest

from tests.services import private_postgres, private_redis
from tests.stack.clients import LONG, wait_for
from tests.stack.processes import Stack

# Without Postgres, nothing else shows that the engine has ended a job.
LOG_RESULTS = """
from inference.engine import Engine
def logged(engine, step=Engine.step):
    updates = step(engine)
    for update in updates:
        if update.result:
            print(f"result of {update.request_id}", flush=True)
    return updates
Engine.step = logged
"""


@pytest.fixture(scope="module")
def servers():
    with private_postgres() as postgres, private_redis() as redis:
        yield postgres, redis


@pytest.fixture(scope="module")
def own_stack(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    chosen = {"MASKFALL_ADMIN_PASSWORD": "open sesame", "MASKFALL_API_KEY": "mf-chosen"}
    with Stack(*(server.url for server in servers), folder, **chosen) as stack:
        yield stack


@pytest.fixture
def api(own_stack):
    return own_stack.api


@pytest.fixture
def worker(own_stack, api):
    if "only" not in own_stack.roles:
        own_stack.start_worker("only", brake=True, prelude=LOG_RESULTS, MASKFALL_LEASE_SECONDS=4)
        api.add_model("tiny")
    return own_stack.roles["only"]


def failing_checks(api):
    return [name for name, passed in api.get("/readyz").json()["checks"].items() if not passed]


def test_first_use_takes_its_credentials_from_the_environment(own_stack):
    with own_stack.console("admin", "open sesame"), own_stack.client("mf-chosen") as client:
        assert client.model("starter")["policy"] == "default"


def test_with_no_worker_it_is_not_ready_and_beat_still_enforces_deadlines(own_stack, api):
    assert (api.get("/readyz").status_code, failing_checks(api)) == (503, ["model"])
    beat = own_stack.start("beat", "beat")
    api.add_model("unserved", workers=["absent"], wait=False)
    assert api.wait(api.submit("unserved", timeout=0.01))["error"]["code"] == "deadline_exceeded"
    assert beat.stop() == 0


def test_without_redis_a_worker_polls_and_shows_as_unhealthy_until_it_consumes_again(
    servers, api, worker
):
    def status():
        return api.ok("GET", "/api/workers/only")["status"]

    _, redis = servers
    redis.kill()
    assert failing_checks(api) == ["broker"]
    assert api.run()["text"]
    wait_for(lambda: status() == "unhealthy")
    assert 'maskfall_worker_consuming{worker="only"} 0.0' in api.get("/metrics").text

    queued = []
    for restart in (redis.start, redis.kill, redis.start):
        queued += [api.submit() for _ in range(3)]
        restart()
    assert {api.wait(job)["status"] for job in queued} == {"succeeded"}
    wait_for(lambda: status() == "running" and api.get("/readyz").is_success)


def test_a_result_made_while_postgres_is_down_is_kept_until_it_is_back(servers, api, worker):
    postgres, _ = servers
    with worker.slowed():
        job = api.wait(api.submit(**LONG | {"max_tokens": 200}), "running")
        postgres.stop()
    response = api.get(f"/api/jobs/{job['id']}")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "database_unavailable")
    assert api.get("/healthz").is_success
    wait_for(
        lambda: worker.log.read_text().partition(f"result of {job['id']}.1")[2],
        lambda since: "Postgres is unreachable" in since,
    )
    postgres.start()
    wait_for(lambda: api.get("/readyz").is_success)
    job = api.wait(job)
    assert (job["status"], job["attempt"]) == ("succeeded", 1)
