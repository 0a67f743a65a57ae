"""What the benchmarks share."""

import json
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.services import private_postgres, private_redis
from tests.stack.orm import connected_to
from tests.stack.processes import Stack


@contextmanager
def private_stack(**env):
    """A stack with no worker, on a Postgres and a Redis of its own, which the ORM here uses."""
    with (
        tempfile.TemporaryDirectory() as folder,
        private_postgres() as postgres,
        private_redis() as redis,
        Stack(postgres.url, redis.url, Path(folder), **env) as stack,
        connected_to(stack),
    ):
        yield stack


def cpu_seconds(*pids):
    """Of these processes and of their descendants, living or not."""
    roots = [psutil.Process(pid) for pid in pids]
    family = roots + [child for root in roots for child in root.children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in family)


def report(figures):
    print(re.sub(r"(\.\d{3})\d+", r"\1", json.dumps(figures, indent=2)))
