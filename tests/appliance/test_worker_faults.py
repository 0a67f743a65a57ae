"""Real worker processes that are stopped, killed, frozen and broken."""

import pytest

from appliance.errors import Conflict
from appliance.models import Job
from appliance.worker.device import find_device
from appliance.worker.presence import Presence
from tests.stack.clients import LONG, wait_for

MEDIUM = LONG | {"max_tokens": 500, "temperature": 1}


@pytest.fixture
def name(api):
    return api.unique("worker")


def move_to_main(api, model):
    api.ok("PATCH", f"/api/models/{model}", {"workers": ["main"]})


def lost_attempts(job):
    return Job.objects.get(pk=job["id"]).lost_attempts


def test_sigterm_finishes_running_jobs_takes_no_more_and_a_second_hands_back_the_rest(
    api, add_model, start_worker, name
):
    worker = start_worker(name, MASKFALL_DRAIN_SECONDS=600)
    model = add_model(workers=[name])
    long, short = (api.wait(api.submit(model, **job), "running") for job in (LONG, MEDIUM))
    worker.process.terminate()
    wait_for(lambda: api.ok("GET", f"/api/workers/{name}")["status"] == "draining")
    late = api.submit(model)
    assert api.wait(short)["status"] == "succeeded"

    assert worker.stop() == 0
    assert (api.job(long)["status"], lost_attempts(long)) == ("queued", 0)
    assert api.job(late)["attempt"] == 0
    assert api.ok("GET", f"/api/workers/{name}")["status"] == "stopped"
    assert api.delete(f"/api/workers/{name}").status_code == 204


def test_a_killed_worker_comes_back_to_its_models_and_jobs(api, add_model, start_worker, name):
    worker = start_worker(name)
    model = add_model(workers=[name])
    job = api.wait(api.submit(model, **MEDIUM), "running")
    worker.kill()
    worker.start()
    cold = api.run("tiny", **job["options"])
    job = api.wait(job)
    assert (job["output_ids"], job["attempt"], lost_attempts(job)) == (cold["output_ids"], 2, 1)


def test_the_name_of_a_running_worker_cannot_be_taken(api):
    with pytest.raises(Conflict, match="another with --name"):
        Presence("main", find_device("cpu"))
    assert api.run()["receipt"]["worker"] == "main"


def test_a_worker_frozen_past_its_lease_cannot_overwrite_the_result(
    api, add_model, start_worker, name
):
    worker = start_worker(name, MASKFALL_LEASE_SECONDS=1.5)
    model = add_model(workers=[name])
    job = api.wait(api.submit(model, **MEDIUM), "running")
    worker.freeze()
    move_to_main(api, model)
    job = api.wait(job)
    assert (job["status"], job["attempt"], job["receipt"]["worker"]) == ("succeeded", 2, "main")

    worker.thaw()
    wait_for(lambda: api.ok("GET", f"/api/workers/{name}")["engines"] == [])
    assert api.job(job) == job
    assert worker.stop() == 0


@pytest.mark.parametrize(
    ("fault", "error"),
    [("raise RuntimeError('CUDA error')", "CUDA error"), ("time.sleep(600)", "on one pass")],
    ids=["raises", "hangs"],
)
def test_a_worker_whose_engine_breaks_leaves_service_and_its_job_runs_elsewhere(
    api, add_model, start_worker, name, fault, error
):
    prelude = f"""
import time
from inference.engine import Engine
def step(engine, step=Engine.step):
    if engine.busy:
        {fault}
    return step(engine)
Engine.step = step
"""
    worker = start_worker(name, prelude=prelude, MASKFALL_STALL_SECONDS=1)
    model = add_model(workers=[name])
    job = api.submit(model)
    assert worker.wait() == 1
    assert error in api.ok("GET", f"/api/workers/{name}")["error"]
    assert (api.job(job)["status"], lost_attempts(job)) == ("queued", 1)
    move_to_main(api, model)
    assert api.wait(job)["status"] == "succeeded"
