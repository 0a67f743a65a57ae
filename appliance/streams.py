"""News of running jobs, from worker to web, in a Redis stream for each job.

Postgres keeps the result, so any entry may be lost. Each names its attempt, and its offset in
characters of the answer, so that a reader can tell a repeat or a gap from new text.
"""

import json
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

# A stream that expires under a running job is written again, as after a restart of Redis.
RUNNING_SECONDS = 600
ENDED_SECONDS = 30
TIMEOUT_SECONDS = 2


class Feed(IntEnum):
    """How much a worker tells about a job while it runs."""

    NONE = 0  # a line of a batch
    END = 1
    TEXT = 2
    DRAFTS = 3  # also the block in the making, after every pass


class Entry(NamedTuple):
    kind: Literal["text", "draft", "end"]
    attempt: int
    offset: int = 0
    text: str = ""
    tokens: Sequence[str | None] = ()  # None is a mask

    @classmethod
    def decode(cls, fields: Mapping[str, str]) -> "Entry":
        return cls(*json.loads(fields["v1"]))


def stream_key(job_id: int) -> str:
    return f"maskfall:job:{job_id}"
