"""Writes the streams of a worker's jobs, on a thread of its own."""

import json
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import redis

from appliance.broker import connection_pool
from appliance.outcomes import Attempt
from appliance.storable import clean_text
from appliance.streams import (
    ENDED_SECONDS,
    RUNNING_SECONDS,
    TIMEOUT_SECONDS,
    Entry,
    Feed,
    stream_key,
)
from appliance.worker.rest import rest
from inference.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

LEAST_REST_SECONDS = 0.01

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


@dataclass(slots=True)
class _Stream:
    key: str
    attempt: int
    feed: int
    text: str = ""
    written: bool = False  # Redis is believed to hold all of `text`


# New text, the tokens of a draft, or None at the end.
_What = str | list[str | None] | None
_News = tuple[_Stream, _What]


class Publisher:
    """Its methods only queue, and ignore attempts that are not open."""

    def __init__(self) -> None:
        self._open: dict[Attempt, _Stream] = {}
        self._news: SimpleQueue[_News | None] = SimpleQueue()
        self._pool = connection_pool(TIMEOUT_SECONDS)
        self._redis: redis.Redis | None = None
        self._reachable = True
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def open(self, attempt: Attempt, feed: int) -> None:
        if feed:
            self._open[attempt] = _Stream(stream_key(attempt.job_id), attempt.number, feed)

    def text(self, attempt: Attempt, text: str) -> None:
        if text and (stream := self._open.get(attempt)) and stream.feed >= Feed.TEXT:
            self._news.put((stream, text))

    def draft(
        self, attempt: Attempt, ids: Sequence[int | None] | None, tokenizer: Tokenizer | None
    ) -> None:
        if ids and (stream := self._open.get(attempt)):
            tokens = [None if token is None else _spell(token, tokenizer) for token in ids]
            self._news.put((stream, tokens))

    def end(self, attempts: Iterable[Attempt]) -> None:
        """Tells readers to look at Postgres, so call it once the outcomes are committed."""
        for attempt in attempts:
            if stream := self._open.pop(attempt, None):
                self._news.put((stream, None))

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
            rest(len(self._open), at_least=LEAST_REST_SECONDS)

    def _write(self, news: list[_News]) -> None:
        made = [(stream, *write) for stream, what in news for write in _entries(stream, what)]
        writes = [(stream.key, json.dumps(entry), seconds) for stream, entry, seconds in made]
        try:
            # It keeps its connection, since taking one from the pool is several system calls.
            self._redis = self._redis or redis.Redis(
                connection_pool=self._pool, single_connection_client=True
            )
            missing: Any = self._redis.eval(_WRITE, 0, json.dumps(writes))
        except redis.RedisError as error:
            if self._reachable:
                logger.warning("Redis is unreachable, so streams will lag: %s", error)
            self._reachable, missing = False, range(len(made))
        else:
            self._reachable = True
        for place in missing:
            made[place][0].written = False


def _entries(stream: _Stream, what: _What) -> Iterator[tuple[Entry, int]]:
    """Each with the seconds for which it keeps its stream, or 0 if that must exist already."""
    if what is None:
        yield Entry("end", stream.attempt), ENDED_SECONDS
        return
    offset = len(stream.text)
    if isinstance(what, str):
        stream.text += clean_text(what)
    if not stream.written:
        stream.written = True
        yield Entry("text", stream.attempt, 0, stream.text), RUNNING_SECONDS
    elif isinstance(what, str):
        yield Entry("text", stream.attempt, offset, stream.text[offset:]), 0
    if not isinstance(what, str):
        yield Entry("draft", stream.attempt, offset, tokens=what), 0


def _spell(token: int, tokenizer: Tokenizer | None) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else f"[{token}]"
