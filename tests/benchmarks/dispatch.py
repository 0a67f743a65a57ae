"""What the appliance costs an engine: python -m tests.benchmarks.dispatch

A tiny model on one CPU thread with short answers ends many jobs a second, so any overhead shows.
A worker with a backlog and an engine alone take turns of about a second, the other standing still,
so that a change in the machine's speed meets both. The rates by CPU time count every thread of
the worker, and hold even on a busy machine; the rates by the clock need a quiet one.
"""

import argparse
import gc
import itertools
import os
import random
import re
import statistics
import time
from typing import NamedTuple

import numpy as np
import psutil
import torch

from appliance.decoding import to_decoding
from appliance.jobs import submit as job_service
from appliance.jobs.submission import Submission
from appliance.messaging.streams import StreamMode
from appliance.models import Job, ModelConfig
from inference.engine import Engine
from tests.benchmarks.harness import private_stack, report

IN_FLIGHT = 256
TURN_SECONDS = 0.95  # so that a turn has one heartbeat, as a second of work would
# Makes the worker log when a job of priority 1 reaches its engine, and count in a shared file.
PROBES = """
import os, time, numpy
from inference.engine import Engine
counts = numpy.memmap(os.environ["COUNTS"], "int64").view(numpy.ndarray)
def submit(engine, *args, submit=Engine.submit, **options):
    if options["priority"] == 1:
        print("reached the engine at", time.time(), flush=True)
    return submit(engine, *args, **options)
def step(engine, step=Engine.step):
    if not counts[0]:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread alone
    counts[:] = [engine._accounts.counts[name] for name in ("passes", "filled_tokens")]
    return step(engine)
Engine.submit, Engine.step = submit, step
"""


def workload():
    """Prompts of 32 random tokens, and answers of 16 to 48 at one token a pass."""
    rng = random.Random(0)
    while True:
        options = {"max_tokens": rng.randint(16, 48), "ignore_eos": True, "threshold": 1}
        yield rng.choices(range(256), k=32), options


class Turn(NamedTuple):
    passes: int
    tokens: int
    seconds: float
    cpu_seconds: float


class Alone:
    def __init__(self, engine):
        self._engine, self._work, self._held = engine, workload(), 0

    def turn(self):
        engine, before = self._engine, self._engine.stats()
        began, cpu_before = time.perf_counter(), time.process_time()
        while (seconds := time.perf_counter() - began) < TURN_SECONDS:
            for prompt, options in itertools.islice(self._work, IN_FLIGHT * 9 // 8 - self._held):
                engine.submit(prompt, to_decoding(options))
                self._held += 1
            self._held -= sum(update.result is not None for update in engine.step())
        after = engine.stats()
        passes, tokens = after.passes - before.passes, after.filled_tokens - before.filled_tokens
        return Turn(passes, tokens, seconds, time.process_time() - cpu_before)


class Queued:
    def __init__(self, worker, counts, feed):
        self._worker, self._counts, self._feed = worker, counts, feed
        self._work, self._backlog = workload(), 3 * IN_FLIGHT

    def turn(self):
        wanted = self._backlog - Job.objects.filter(status="queued").count()
        work = list(itertools.islice(self._work, wanted))
        for start in range(0, wanted, 32):
            some = [Submission(prompt=p, options=o) for p, o in work[start : start + 32]]
            job_service.submit_choices("tiny", some, None, self._feed)
        before, began = self._read(), time.perf_counter()
        self._worker.thaw()
        time.sleep(TURN_SECONDS)
        self._worker.freeze()
        seconds = time.perf_counter() - began
        passes, tokens, cpu_seconds = self._read() - before
        self._backlog = max(self._backlog, int(tokens) // 16)  # two turns' worth
        return Turn(passes, tokens, seconds, cpu_seconds)

    def _read(self):
        return np.array(
            [*self._counts, sum(psutil.Process(self._worker.process.pid).cpu_times()[:2])]
        )


def idle_latencies_ms(stack, worker, count):
    """From just before the HTTP request to the engine's `submit`."""
    sent = []
    for _ in range(count):
        sent.append(time.time())
        job = stack.api.submit(max_tokens=1, priority=1)
        time.sleep(0.05)  # polling at once would compete for the cores
        stack.api.wait(job)
    reached = re.findall(r"reached the engine at (\S+)", worker.log.read_text())
    return [1000 * (float(end) - start) for start, end in zip(sent, reached, strict=True)]


def measure(stack, options):
    counts = np.memmap(stack.folder / "counts", "int64", "w+", shape=2)
    worker = stack.start_worker("bench", prelude=PROBES, COUNTS=counts.filename)
    stack.api.add_model("tiny", max_running_requests=IN_FLIGHT, cache={"device_tokens": 131_072})
    latencies = idle_latencies_ms(stack, worker, options.submits)
    worker.freeze()
    torch.set_num_threads(1)
    with Engine(ModelConfig.objects.get(name="tiny").engine_config("cpu")) as engine:
        gc.freeze()  # as a worker does
        # The cores of a virtual machine differ in speed, so both engines run on the first.
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        alone, queued = Alone(engine), Queued(worker, counts, StreamMode[options.feed.upper()])
        _, *pairs = [(alone.turn(), queued.turn()) for _ in range(1 + options.pairs)]
    assert not Job.objects.filter(attempt__gt=1).exists()
    assert not Job.objects.filter(status="failed").exists()

    def rate(turns, what, per):
        return sum(getattr(t, what) for t in turns) / sum(getattr(t, per) for t in turns)

    def compare(what, per):
        direct, through = (rate(turns, what, per) for turns in zip(*pairs, strict=True))
        shares = [rate([b], what, per) / rate([a], what, per) for a, b in pairs]
        error = statistics.stdev(shares) / len(shares) ** 0.5
        return {"alone": direct, "queued": through, "share": through / direct, "error": error}

    return {
        "cores": len(cores),
        "load_average": os.getloadavg()[0],
        "in_flight": IN_FLIGHT,
        "feed": options.feed,
        "passes_per_s": compare("passes", "seconds"),
        "tokens_per_s": compare("tokens", "seconds"),
        "passes_per_cpu_s": compare("passes", "cpu_seconds"),
        "idle_submit_median_ms": statistics.median(latencies),
        "idle_submit_p90_ms": statistics.quantiles(latencies, n=10)[-1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=13, help="of turns, after one to warm up")
    parser.add_argument("--submits", type=int, default=40, help="to an idle worker")
    parser.add_argument(
        "--feed",
        choices=("text", "end", "none"),
        default="text",
        help="what the worker publishes: text for the job API, none for a batch",
    )
    options = parser.parse_args()
    with private_stack(MASKFALL_LEASE_SECONDS=600, MASKFALL_POLL_SECONDS=0) as stack:
        report(measure(stack, options))


if __name__ == "__main__":
    main()
