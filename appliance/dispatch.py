"""Celery messages to workers. Postgres holds the truth, so a lost message only causes a delay."""

import logging
from collections.abc import Iterable

from django.db import transaction
from kombu.exceptions import OperationalError
from redis import RedisError

from appliance.celery import DISPATCH, REFRESH, app, worker_queue
from appliance.models import EngineState, Worker

logger = logging.getLogger(__name__)

# A worker that was away for longer looks at the database anyway when it comes back.
EXPIRES_SECONDS = 60


def dispatch(worker: str, model_id: int) -> None:
    """Tells one engine that a job is waiting."""
    _send(DISPATCH, [worker], model_id)


def dispatch_to_all(model_ids: Iterable[int]) -> None:
    """For many jobs at once: tells every ready engine of these models."""
    ready = EngineState.objects.ready().filter(model__in=model_ids)
    for worker, model_id in ready.values_list("worker__name", "model"):
        dispatch(worker, model_id)


def refresh(workers: Iterable[str] | None = None) -> None:
    """Tells these workers, or all, to reread their models and leases before the next heartbeat."""
    if workers is None:
        workers = Worker.objects.live().values_list("name", flat=True)
    _send(REFRESH, list(workers))


def _send(task: str, workers: list[str], *args: int) -> None:
    def send() -> None:
        try:
            for name in workers:
                app.send_task(
                    task, args, queue=worker_queue(name), expires=EXPIRES_SECONDS, retry=False
                )
        except (OperationalError, RedisError) as error:
            logger.warning("Redis is unreachable, so workers will have to poll: %s", error)

    transaction.on_commit(send)
