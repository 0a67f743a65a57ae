"""Celery tasks. Each is a thin door, and none waits for a generation."""

from django.db import close_old_connections

from appliance import jobs
from appliance.celery import DISPATCH, REFRESH, SWEEP, app
from appliance.worker.doorbell import doorbell


@app.task(name=DISPATCH)
def dispatch(model_id: int) -> None:
    doorbell.ring_for_jobs(model_id)


@app.task(name=REFRESH)
def refresh() -> None:
    doorbell.ring_for_refresh()


@app.task(name=SWEEP)
def sweep() -> None:
    try:
        jobs.sweep_jobs()
    finally:
        close_old_connections()
