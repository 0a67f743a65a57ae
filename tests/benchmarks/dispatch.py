# ruff: noqa: E402
"""What the appliance costs an engine: python -m tests.bench_dispatch

A tiny model on one CPU thread with short answers ends many jobs a second, so any overhead shows.
The run uses a Postgres and a Redis of its own.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

from tests.stack.orm import connected_to, set_up_django

set_up_django()

import torch
from django.db.models import Max, Sum

from appliance import jobs
from appliance.door import Submission
from appliance.models import Job, ModelConfig
from appliance.models.job import UNFINISHED
from appliance.options import to_decoding
from inference.engine import Engine
from tests.services import private_postgres, private_redis
from tests.stack.processes import Stack

IN_FLIGHT = 256
# Makes the worker log the moment at which a job of priority 1 reaches its engine.
STOPWATCH = """
import time
from inference.engine import Engine
def submit(engine, *args, submit=Engine.submit, **options):
    if options["priority"] == 1:
        print("reached the engine at", time.time(), flush=True)
    return submit(engine, *args, **options)
Engine.submit = submit
"""


def workload(count, seed):
    """Prompts of 32 random tokens, and answers of 16 to 48 at one token a pass."""
    rng = random.Random(seed)
    return [
        (
            [rng.randrange(256) for _ in range(32)],
            {"max_tokens": rng.randint(16, 48), "ignore_eos": True, "threshold": 1},
        )
        for _ in range(count)
    ]


def drain_alone(engine, work):
    before, began = engine.stats().passes, time.time()
    results = engine.generate(
        [ids for ids, _ in work], [to_decoding(options) for _, options in work]
    )
    seconds = time.time() - began
    return rates(engine.stats().passes - before, sum(len(r.output_ids) for r in results), seconds)


def drain_queue(stack, worker, work):
    """The worker is frozen while the queue fills, so it meets every job's Celery message too."""

    def passes():
        time.sleep(1.5)  # until the next heartbeat has reported
        return stack.api.wait_ready("tiny")[0]["stats"]["passes"]

    before = passes()
    worker.freeze()
    ids = [jobs.submit_job("tiny", Submission(prompt=p, options=o), None).pk for p, o in work]
    rows = Job.objects.filter(pk__gte=ids[0])
    began = time.time()
    worker.thaw()
    while rows.filter(status__in=UNFINISHED).exists():
        time.sleep(0.5)
    assert rows.filter(status=Job.Status.SUCCEEDED, attempt=1).count() == len(work)
    end = rows.aggregate(at=Max("finished_at"), tokens=Sum("completion_tokens"))
    return rates(passes() - before, end["tokens"], end["at"].timestamp() - began)


def rates(passes, tokens, seconds):
    return {"passes_per_s": passes / seconds, "tokens_per_s": tokens / seconds}


def idle_latencies_ms(stack, worker, count):
    """From just before the HTTP request to the engine's `submit`."""
    sent = []
    for _ in range(count):
        sent.append(time.time())
        job = stack.api.submit(max_tokens=1, priority=1)
        time.sleep(0.1)  # polling at once would compete for the cores
        stack.api.wait(job)
    reached = re.findall(r"reached the engine at (\S+)", worker.log.read_text())
    return [1000 * (float(end) - start) for start, end in zip(sent, reached, strict=True)]


def measure(stack, options):
    worker = stack.start_worker("bench", prelude=STOPWATCH, MASKFALL_POLL_SECONDS=0)
    stack.api.add_model("tiny", max_running_requests=IN_FLIGHT, cache={"device_tokens": 131_072})
    latencies = idle_latencies_ms(stack, worker, options.submits)
    torch.set_num_threads(1)
    rounds = []
    with Engine(ModelConfig.objects.get(name="tiny").engine_config("cpu")) as engine:
        for seed in range(options.rounds):
            work = workload(options.jobs, seed)
            rounds.append(
                {"alone": drain_alone(engine, work), "queue": drain_queue(stack, worker, work)}
            )

    def share(rate):
        return statistics.median(each["queue"][rate] / each["alone"][rate] for each in rounds)

    return {
        "cores": len(os.sched_getaffinity(0)),
        "jobs": options.jobs,
        "in_flight": IN_FLIGHT,
        "rounds": rounds,
        "share_of_pass_rate": share("passes_per_s"),
        "share_of_token_rate": share("tokens_per_s"),
        "idle_submit_median_ms": statistics.median(latencies),
        "idle_submit_p90_ms": statistics.quantiles(latencies, n=10)[-1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1024, help="in each round's queue")
    parser.add_argument("--rounds", type=int, default=3, help="of the engine alone, then the queue")
    parser.add_argument("--submits", type=int, default=60, help="to an idle worker")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        private_postgres() as postgres,
        private_redis() as redis,
        Stack(postgres.url, redis.url, Path(folder), MASKFALL_LEASE_SECONDS=600) as stack,
        connected_to(stack),
    ):
        report = json.dumps(measure(stack, options), indent=2)
    print(re.sub(r"(\.\d{3})\d+", r"\1", report))


if __name__ == "__main__":
    main()
