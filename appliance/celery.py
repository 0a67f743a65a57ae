"""The Celery app, its queues and the names of its tasks."""

import threading

from celery import Celery
from django.conf import settings

DISPATCH = "maskfall.dispatch"
REFRESH = "maskfall.refresh"
SWEEP = "maskfall.sweep"
# Served by `beat`, so that housekeeping never competes with an engine for the interpreter.
CONTROL_QUEUE = "maskfall.control"

# Without the Django fixup, which would run the system checks and so import the web layer.
app = Celery("maskfall", fixups=[], include=["appliance.tasks"])
app.add_defaults(
    lambda: {
        "broker_url": settings.BROKER_URL,
        "broker_connection_max_retries": None,
        "broker_connection_retry_on_startup": True,
        "broker_transport_options": {
            "socket_connect_timeout": 2,
            "socket_timeout": 5,
            "max_retries": 0,  # for senders, who would hold up a request; consumers keep trying
            # Messages need no redelivery and no order, and both cost a worker's interpreter time.
            "ack_emulation": False,
            "priority_steps": [0],
        },
        "task_default_queue": CONTROL_QUEUE,
        "task_ignore_result": True,
        "worker_enable_remote_control": False,
        "beat_schedule": {"sweep": {"task": SWEEP, "schedule": 2, "options": {"expires": 2}}},
    }
)


def worker_queue(name: str) -> str:
    return f"maskfall.worker.{name}"


def consume(queue: str, *, pool: str, concurrency: int = 1) -> threading.Thread:
    """Runs a Celery worker on a daemon thread, which leaves signals and exit to the caller."""
    worker = app.WorkController(
        hostname=queue,
        queues=[queue],
        pool_cls=pool,
        concurrency=concurrency,
        prefetch_multiplier=0,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    thread = threading.Thread(target=worker.start, name="celery", daemon=True)
    thread.start()
    return thread
