"""Takes in jobs that someone is waiting for: within a key's limits, and once if asked twice."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import datetime

from django.db import IntegrityError, transaction

from appliance import limits
from appliance.door import MAX_TIMEOUT_SECONDS, Door, Submission, check_model
from appliance.errors import Conflict, Unavailable
from appliance.jobs import enqueue_jobs
from appliance.models import ApiKey, EngineState, Job, ModelConfig, Worker
from appliance.streams import Feed


def submit_job(
    model: str,
    submission: Submission,
    key: ApiKey | None,
    feed: Feed = Feed.TEXT,
    idempotency_key: str | None = None,
) -> Job:
    def admit() -> tuple[Door, Job]:
        door = _door(model, key)
        return door, door.admit(submission, key)

    return _once(admit, key, feed, idempotency_key, [model, vars(submission)])


def retry_job(job: Job, key: ApiKey | None, idempotency_key: str | None = None) -> Job:
    """A new job of `key`, with the input, options, seed and time limit of a finished one."""

    def admit() -> tuple[Door, Job]:
        if not job.is_finished:
            raise Conflict("job_unfinished", f"The job is still {job.status}.")
        if job.erased_at:
            raise Conflict("job_erased", "The job's prompt is no longer kept.")
        submission = Submission(
            **job.input,
            options=job.options,
            priority=job.priority,
            timeout=None if job.deadline is None else _time_limit(job, job.deadline),
            labels=job.labels,
        )
        door = _door(job.model_name, key)
        again = door.admit(submission, key)
        again.retry_of = job.pk
        if again.key_id == job.key_id:
            again.salt = job.salt  # which is all that is kept of its cache_salt
        return door, again

    return _once(admit, key, Feed.TEXT, idempotency_key, job.pk)


def submit_choices(
    model: str, submissions: Sequence[Submission], key: ApiKey | None, feed: Feed
) -> list[Job]:
    """All or none, for a caller who holds the line, and so is refused if no worker would come."""
    door = _door(model, key)
    jobs = [door.admit(submission, key) for submission in submissions]
    if not door.ready_engines and not is_served(door.model):
        raise no_worker(model)
    _save(door, jobs, key, feed)
    return jobs


def is_served(model: ModelConfig) -> bool:
    """Whether some worker that takes jobs has the model, is loading it, or is about to."""
    failed = model.engines.filter(state=EngineState.State.FAILED, model_version=model.version)
    workers = Worker.objects.live().filter(state=Worker.State.RUNNING, drain_requested=False)
    names = workers.exclude(pk__in=failed.values("worker")).values_list("name", flat=True)
    return (model.enabled or model.finishes_queue) and any(map(model.is_assigned_to, names))


def no_worker(model: str) -> Unavailable:
    return Unavailable("no_worker", f"No worker is serving the model {model!r}.", "model")


def _time_limit(job: Job, deadline: datetime) -> float:
    # The two times come from different clocks, so a tiny limit can seem to be below zero.
    return min(max((deadline - job.created_at).total_seconds(), 0.001), MAX_TIMEOUT_SECONDS)


def _door(model: str, key: ApiKey | None) -> Door:
    if key:
        check_model(key, model)  # first, so that the key learns nothing of the model's state
    return Door(model)


def _once(
    admit: Callable[[], tuple[Door, Job]],
    key: ApiKey | None,
    feed: Feed,
    idempotency_key: str | None,
    request: object,
) -> Job:
    """Saves the job that `admit` makes, unless the idempotency key has one already."""
    if idempotency_key is None:
        door, job = admit()
        _save(door, [job], key, feed)
        return job
    digest = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
    earlier = Job.objects.filter(key=key, idempotency_key=idempotency_key)
    if not (found := earlier.first()):
        door, job = admit()
        job.idempotency_key, job.request_hash = idempotency_key, digest
        try:
            _save(door, [job], key, feed)
            return job
        except IntegrityError:
            if not (found := earlier.first()):  # else its twin has just won the race
                raise
    if found.request_hash != digest:
        message = f"This Idempotency-Key made job {found.pk}, from a different request."
        raise Conflict("idempotency_key_reused", message, "Idempotency-Key")
    return found


def _save(door: Door, jobs: list[Job], key: ApiKey | None, feed: Feed) -> None:
    for job in jobs:
        job.feed = feed
    # Only a quota needs its lock held, and outside a transaction a job may save a message.
    with transaction.atomic() if key and key.token_quota is not None else nullcontext():
        limits.check_room(key, door.model, len(jobs))
        enqueue_jobs(door, jobs)
