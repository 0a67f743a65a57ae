"""How many jobs a second the control plane carries: python -m tests.benchmarks.control_plane

Real web, worker, Postgres and Redis processes, with engines that answer at once. Every job has 512
tokens in and 256 out. CPU time for each job hardly depends on what else the machine is doing.
"""

import argparse
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import redis
from django.conf import settings
from django.db import connection

from appliance.jobs import queue as job_queue
from appliance.jobs.admission import JobFactory
from appliance.jobs.submission import Submission
from appliance.messaging import dispatch
from appliance.models import ApiKey, Job
from appliance.models.job import UNFINISHED
from tests.benchmarks.harness import cpu_seconds, private_stack, report

JOBS_PER_S_OF_A_GPU = 33  # an H100 with LLaDA2.0-mini and this workload
OPTIONS = {"max_tokens": 256, "ignore_eos": True}
CLIENTS = 4
# An engine computes its first job, and gives that answer to all the others, in eight pieces.
INSTANT = """
import dataclasses
from inference.engine import Engine
from inference.results import Update
def submit(engine, prompt, decoding, *, request_id, priority, timeout, cache_salt, resume):
    if not hasattr(engine, "answer"):
        [engine.answer] = engine.generate([prompt], decoding)
    result = dataclasses.replace(engine.answer, request_id=request_id)
    size = -(-len(result.text) // 8)
    for n in range(8):
        piece = result.text[n * size : (n + 1) * size]
        engine._delivery.updates.append(Update(request_id, piece, result if n == 7 else None))
    return engine._make_request(prompt, decoding, request_id, priority, cache_salt)
Engine.submit = submit
"""


def prompts(count):
    return ["".join(random.choices("abcdefghijklmnopqrstuvwxyz ", k=512)) for _ in range(count)]


def submit_live(stack, count):
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda prompt: stack.api.submit(prompt=prompt, **OPTIONS), prompts(count)))


def admit_batch(count):
    factory, key = JobFactory("tiny"), ApiKey.objects.get()
    return [factory.admit(Submission(prompt=p, options=OPTIONS), key) for p in prompts(count)]


def submit_batch(lines):
    job_queue.insert_jobs(lines)
    dispatch.dispatch_to_all([lines[0].model_id])


def read_meters(stack, workers):
    with connection.cursor() as cursor, redis.Redis.from_url(settings.REDIS_URL) as broker:
        cursor.execute("SELECT pg_backend_pid(), pg_current_wal_lsn() - '0/0'")
        backend, wal_bytes = cursor.fetchone()
        redis_pid = broker.info()["process_id"]
    return {
        "postgres_cpu_ms": 1000 * cpu_seconds(psutil.Process(backend).ppid()),
        "redis_cpu_ms": 1000 * cpu_seconds(redis_pid),
        "web_cpu_ms": 1000 * cpu_seconds(stack.web.process.pid),
        "worker_cpu_ms": 1000 * cpu_seconds(*(worker.process.pid for worker in workers)),
        "wal_kb": int(wal_bytes) / 1000,
    }


def measure(stack, workers, count, submit):
    before, began = read_meters(stack, workers), time.perf_counter()
    submit()
    while Job.objects.filter(status__in=UNFINISHED).exists():
        time.sleep(0.1)
    seconds, after = time.perf_counter() - began, read_meters(stack, workers)
    assert not Job.objects.exclude(status="succeeded").exists()
    each = {name: (after[name] - before[name]) / count for name in after}
    return {
        "jobs_per_s": count / seconds,
        "for_each_job": each,
        "gpus_for_each_postgres_core": 1000 / each["postgres_cpu_ms"] / JOBS_PER_S_OF_A_GPU,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", type=int, default=1000, help="jobs sent one by one over HTTP")
    parser.add_argument("--batch", type=int, default=5000, help="jobs queued at once")
    options = parser.parse_args()
    with private_stack() as stack:
        workers = [stack.start_worker(name, prelude=INSTANT) for name in ("one", "two")]
        stack.api.add_model("tiny", max_running_requests=64)
        stack.api.wait_ready("tiny", workers=len(workers))
        measure(stack, workers, 40, lambda: submit_live(stack, 40))
        live = measure(stack, workers, options.live, lambda: submit_live(stack, options.live))
        lines = admit_batch(options.batch)
        batch = measure(stack, workers, options.batch, lambda: submit_batch(lines))
    machine = {"cores": len(os.sched_getaffinity(0)), "load_average": os.getloadavg()[0]}
    report({**machine, "live": live, "batch": batch})


if __name__ == "__main__":
    main()
