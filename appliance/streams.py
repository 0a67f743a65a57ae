"""News of running jobs, from worker to web, in a Redis stream for each job.

Postgres keeps the result, so any entry may be lost. Each names its attempt, and its offset in
characters of the answer, so that a reader can tell a repeat or a gap from new text.
"""

import json
import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import redis
from django.conf import settings

from appliance.storable import clean_text
from inference.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# A stream that expires under a running job is written again, as after a restart of Redis.
RUNNING_SECONDS = 600
ENDED_SECONDS = 30
# Each write takes the interpreter from the engines, so news is gathered for this long.
REST_SECONDS = 0.01
TIMEOUT_SECONDS = 2

Attempt = tuple[int, int]  # job id, number

# Takes [key, entry, seconds] lists. With seconds it makes the stream if need be; without, it
# returns the place of an entry whose stream is gone. One call is far cheaper than a pipeline.
_WRITE = """
local missing = {}
for place, write in ipairs(cjson.decode(ARGV[1])) do
    local key, entry, seconds = unpack(write)
    if seconds > 0 then
        redis.call('XADD', key, '*', 'v1', entry)
        redis.call('EXPIRE', key, seconds)
    elseif not redis.call('XADD', key, 'NOMKSTREAM', '*', 'v1', entry) then
        table.insert(missing, place - 1)
    end
end
return missing
"""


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


@dataclass
class _Stream:
    feed: int
    text: str = ""
    written: bool = False  # Redis is believed to hold all of `text`


class Publisher:
    """A worker's writer. Its methods only queue, and ignore attempts that are not open."""

    def __init__(self) -> None:
        self._open: dict[Attempt, _Stream] = {}
        self._news: SimpleQueue[tuple[int, _Stream, Entry] | None] = SimpleQueue()
        self._redis = redis.Redis.from_url(
            settings.REDIS_URL,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
        )
        self._reachable = True
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def open(self, attempt: Attempt, feed: int) -> None:
        if feed:
            self._open[attempt] = _Stream(feed)

    def text(self, attempt: Attempt, text: str) -> None:
        stream = self._open.get(attempt)
        if text and stream and stream.feed >= Feed.TEXT:
            self._news.put((attempt[0], stream, Entry("text", attempt[1], text=clean_text(text))))

    def draft(
        self, attempt: Attempt, ids: Sequence[int | None] | None, tokenizer: Tokenizer | None
    ) -> None:
        if ids and (stream := self._open.get(attempt)):
            tokens = [None if token is None else _spell(token, tokenizer) for token in ids]
            self._news.put((attempt[0], stream, Entry("draft", attempt[1], tokens=tokens)))

    def end(self, attempts: Iterable[Attempt]) -> None:
        """Tells readers to look at Postgres, so call it once the outcomes are committed."""
        for attempt in attempts:
            if stream := self._open.pop(attempt, None):
                self._news.put((attempt[0], stream, Entry("end", attempt[1])))

    def close(self) -> None:
        self._news.put(None)
        self._thread.join(TIMEOUT_SECONDS)

    def _run(self) -> None:
        while True:
            news = [self._news.get()]
            news += [self._news.get() for _ in range(self._news.qsize())]
            self._write([item for item in news if item])
            if None in news:
                return
            time.sleep(REST_SECONDS)

    def _write(self, news: list[tuple[int, _Stream, Entry]]) -> None:
        writes: list[tuple[str, str, int]] = []
        streams: list[_Stream] = []  # the one behind each write
        for job_id, stream, entry in news:
            key, offset = stream_key(job_id), len(stream.text)
            stream.text += entry.text
            if entry.kind == "end":
                entries = [(entry, ENDED_SECONDS)]
            elif stream.written:
                entries = [(entry._replace(offset=offset), 0)]
            else:
                entries = [(Entry("text", entry.attempt, 0, stream.text), RUNNING_SECONDS)]
                if entry.kind == "draft":
                    entries.append((entry._replace(offset=offset), 0))
                stream.written = True
            for each, seconds in entries:
                writes.append((key, json.dumps(each), seconds))
                streams.append(stream)
        try:
            missing: Any = self._redis.eval(_WRITE, 0, json.dumps(writes))
        except redis.RedisError as error:
            if self._reachable:
                logger.warning("Redis is unreachable, so streams will lag: %s", error)
            self._reachable = False
            lost = [stream for _, stream, _ in news]
        else:
            self._reachable = True
            lost = [streams[place] for place in missing]
        for stream in lost:
            stream.written = False


def _spell(token: int, tokenizer: Tokenizer | None) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else f"[{token}]"
