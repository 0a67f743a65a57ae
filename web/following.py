"""Follows jobs to their end. Redis brings the news early, and Postgres has the last word."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple

from django.conf import settings
from django.db import InterfaceError, OperationalError
from django.utils import timezone
from redis import RedisError
from redis.asyncio import Redis

from appliance import intake
from appliance.errors import Conflict, Unavailable
from appliance.models import Job, ModelConfig
from appliance.streams import TIMEOUT_SECONDS, Entry, stream_key
from web.database import query
from web.transcript import Transcript

POLL_SECONDS = 1
REDIS_REST_SECONDS = 0.25
KEEPALIVE_SECONDS = 10
NO_WORKER_SECONDS = 10  # for a worker that has left to come back
NO_DATABASE_SECONDS = 60
PARTIAL_ANSWER = timedelta(seconds=2)  # for a worker to add its text to a cancelled job
BULKY = ("input", "prompt_ids", "page_keys", "perf_dump", "step_times")


class Delta(NamedTuple):
    choice: int
    offset: int
    text: str
    mark: str


class Draft(NamedTuple):
    choice: int
    offset: int
    tokens: Sequence[str | None]


class Status(NamedTuple):
    choice: int
    status: str


class Done(NamedTuple):
    choice: int
    job: Job


Event = Delta | Draft | Status | Done | None  # None: there has been no news for a while


class Follower:
    """Follows jobs of one model. An event's `choice` is the place of its job among them."""

    def __init__(self, jobs: Sequence[Job], *, text: bool, mark: str | None = None) -> None:
        self.jobs = list(jobs)  # each is replaced once it has finished
        self._pending = {job.pk: choice for choice, job in enumerate(jobs)}
        self._statuses = [job.status for job in jobs]
        self._transcripts = [Transcript(job.attempt, mark) for job in jobs] if text else None
        self._cursors: dict[Any, Any] = {stream_key(job.pk): "0" for job in jobs}
        self._served_at = self._answered_at = time.monotonic()

    @property
    def unfinished(self) -> list[int]:
        return list(self._pending)

    async def require_worker(self) -> None:
        """Refuses to begin a wait that no worker would end."""
        if any(map(_needs_worker, self.jobs)) and not await query(self._is_served):
            raise intake.no_worker(self.jobs[0].model_name)

    async def wait(self) -> None:
        async for _ in self.events():
            pass

    async def events(self) -> AsyncIterator[Event]:
        """Ends after a `Done` for every job, or with a `Refusal`."""
        heard_at = time.monotonic()
        poll_at = heard_at + (0 if self.jobs[0].is_finished else POLL_SECONDS)
        while self._pending:
            for job_id, entry in await self._read(poll_at - time.monotonic()):
                if entry.kind == "end":
                    poll_at = 0
                    continue
                for event in self._on_entry(self._pending[job_id], entry):
                    heard_at = time.monotonic()
                    yield event
            if time.monotonic() >= poll_at:
                for job in await query(self._poll):
                    for event in self._on_row(self._pending[job.pk], job):
                        yield event
                poll_at = time.monotonic() + POLL_SECONDS
            if time.monotonic() > heard_at + KEEPALIVE_SECONDS:
                heard_at = time.monotonic()
                yield None

    def _on_entry(self, choice: int, entry: Entry) -> Iterator[Event]:
        if self._transcripts is None:
            return
        transcript = self._transcripts[choice]
        offset = transcript.shown
        if text := transcript.take(entry):
            yield from self._on_status(choice, Job.Status.RUNNING)
            yield Delta(choice, offset, text, transcript.mark)
        elif entry.kind == "draft" and transcript.continues(entry):
            yield from self._on_status(choice, Job.Status.RUNNING)
            yield Draft(choice, offset, entry.tokens)

    def _on_status(self, choice: int, status: str) -> Iterator[Event]:
        if status != self._statuses[choice] and not self.jobs[choice].is_finished:
            self._statuses[choice] = status
            yield Status(choice, status)

    def _on_row(self, choice: int, job: Job) -> Iterator[Event]:
        if not job.finished_at:
            yield from self._on_status(choice, job.status)
            return
        if job.lease_expires_at and timezone.now() < job.finished_at + PARTIAL_ANSWER:
            return
        self.jobs[choice] = job
        del self._pending[job.pk], self._cursors[stream_key(job.pk)]
        if self._transcripts:
            transcript = self._transcripts[choice]
            offset = transcript.shown
            try:
                if text := transcript.finish(job.text):
                    yield Delta(choice, offset, text, transcript.mark)
            except Conflict:
                # A job that was cut short may have kept less than it had streamed.
                if job.status == Job.Status.SUCCEEDED:
                    raise
        yield Done(choice, job)

    async def _read(self, seconds: float) -> list[tuple[int, Entry]]:
        block = round(seconds * 1000) + 1 if seconds > 0 else None
        try:
            streams: Any = await _redis().xread(self._cursors, block=block)
        except (RedisError, OSError):
            await asyncio.sleep(min(seconds, REDIS_REST_SECONDS))
            streams = []
        # redis-py sends under `asyncio.wait_for`, which before Python 3.12 can swallow a cancel.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        entries = []
        for key, rows in streams:
            self._cursors[key] = rows[-1][0]
            job_id = int(key.rpartition(":")[2])
            entries += [(job_id, Entry.decode(fields)) for _, fields in rows]
        return entries

    def _poll(self) -> list[Job]:
        now = time.monotonic()
        try:
            jobs = list(Job.objects.filter(pk__in=self.unfinished).defer(*BULKY))
            if not any(map(_needs_worker, jobs)) or self._is_served(recent=True):
                self._served_at = now
        except (OperationalError, InterfaceError):
            if now < self._answered_at + NO_DATABASE_SECONDS:
                self._served_at = time.monotonic()  # workers cannot report meanwhile
                return []
            raise Unavailable("database_unavailable", "The database is not answering.") from None
        self._answered_at = now
        if len(jobs) < len(self._pending):
            raise Conflict("job_erased", "The job is no longer kept.")
        if now > self._served_at + NO_WORKER_SECONDS:
            raise intake.no_worker(self.jobs[0].model_name)
        return jobs

    def _is_served(self, recent: bool = False) -> bool:
        now = time.monotonic()
        return _served(self.jobs[0].model_id, now // POLL_SECONDS if recent else now)


def _needs_worker(job: Job) -> bool:
    if job.status == Job.Status.RUNNING and job.lease_expires_at:
        return job.lease_expires_at < timezone.now()
    return job.status == Job.Status.QUEUED


@lru_cache
def _served(model_id: int | None, moment: float) -> bool:
    """All who ask with the same `moment` share one answer."""
    model = ModelConfig.objects.filter(pk=model_id or 0).first()
    return model is not None and intake.is_served(model)


@cache
def _redis() -> Redis:
    return Redis.from_url(
        settings.REDIS_URL,
        decode_responses=True,
        max_connections=2**31,  # each waiting request blocks one
        socket_connect_timeout=TIMEOUT_SECONDS,
        socket_timeout=POLL_SECONDS + TIMEOUT_SECONDS,
    )
