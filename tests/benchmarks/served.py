"""The engine's throughput workload, through the whole appliance: python -m tests.benchmarks.served

Each request is a call to /v1/completions of its own, under the cache policy that `up` makes.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from appliance.door import Door
from appliance.models import Job
from tests.benchmarks.harness import private_stack, report
from tests.stack.clients import TINY

MODEL = "measured"
PROMPT_TOKENS, NEW_TOKENS = 512, 256
OPTIONS = {"algorithm": "threshold", "threshold": 0.95, "ignore_eos": True}


def measure(api, requests, rounds):
    """Requests sent together, timed until the last one is answered. One round warms up."""
    vocabulary, draw = Door(MODEL).checkpoint.spec.vocab_size, random.Random(requests)
    ids = range(1000, 150_000) if vocabulary > 150_000 else range(vocabulary)

    def complete(prompt):
        body = {"model": MODEL, "prompt": prompt, "max_tokens": NEW_TOKENS, **OPTIONS}
        return int(api.ok("POST", "/v1/completions", body)["id"].rpartition("-")[2])

    jobs, seconds = [], 0
    with ThreadPoolExecutor(requests) as clients:
        for timed in (False, *[True] * rounds):
            prompts = [draw.choices(ids, k=PROMPT_TOKENS) for _ in range(requests)]
            began = time.perf_counter()
            answered = list(clients.map(complete, prompts))
            if timed:
                seconds += time.perf_counter() - began
                jobs += Job.objects.filter(pk__in=answered)
    tokens = sum(job.completion_tokens for job in jobs)
    return {
        "tokens_per_s": tokens / seconds,
        "tokens_per_pass": tokens / sum(job.receipt["denoise_passes"] for job in jobs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=TINY, help="a folder; by default a tiny one")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 64])
    options = parser.parse_args()
    folder = options.model.resolve()
    with private_stack(MASKFALL_MODEL_ROOTS=folder) as stack:
        stack.start("worker", "worker", "--device", options.device)
        began = time.perf_counter()
        stack.api.ok("POST", "/api/models", {"name": MODEL, "source": str(folder)})
        [engine] = stack.api.wait_ready(MODEL)
        loaded = {"seconds": time.perf_counter() - began, "pool_tokens": engine["pool_tokens"]}
        rates = {n: measure(stack.api, n, max(3, 8 // n)) for n in options.requests}
    report({"load": loaded, "requests": rates})


if __name__ == "__main__":
    main()
