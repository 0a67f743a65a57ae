"""A worker's own rows: taking a name, heartbeats, engine reports and leaving."""

import os
import socket
import time

from django.conf import settings
from django.db import IntegrityError, connection
from django.utils import timezone

from appliance import jobs
from appliance.errors import Conflict
from appliance.models import EngineState, Worker
from appliance.storable import clean_text
from appliance.worker.device import Device

# How many missed heartbeats show that the last process with a name is dead.
SILENT_BEATS = 3
_REPORTED = [f.name for f in EngineState._meta.fields if f.name not in ("id", "worker", "model")]
_BEAT = """
UPDATE appliance_worker
SET heartbeat_at = now(), consuming = %(consuming)s, memory_used_bytes = %(used)s,
    state = CASE WHEN %(stopping)s OR (drain_requested AND %(busy)s) THEN 'draining'
        WHEN drain_requested THEN 'drained' ELSE 'running' END
WHERE name = %(name)s AND started_at = %(started_at)s RETURNING drain_requested
"""


class Presence:
    def __init__(self, name: str, device: Device) -> None:
        """Takes the name over from a process that has stopped or died, and requeues its jobs."""
        _wait_until_free(name)
        now = timezone.now()
        self._worker, _ = Worker.objects.update_or_create(
            name=name,
            defaults={
                "hostname": socket.gethostname(),
                "pid": os.getpid(),
                "device": device.id,
                "device_name": device.name,
                "memory_bytes": device.memory_bytes,
                "consuming": True,
                "state": Worker.State.RUNNING,
                "error": "",
                "started_at": now,
                "heartbeat_at": now,
            },
        )
        self._ours = Worker.objects.filter(name=name, started_at=now)
        self.name, self.device = name, device
        self.drain_requested = self._worker.drain_requested
        self._worker.engines.all().delete()
        jobs.requeue_jobs_of(name)

    def beat(self, *, stopping: bool, busy: bool, consuming: bool) -> bool:
        """False once another process has the name, or the row was deleted."""
        values = {
            "name": self.name,
            "started_at": self._worker.started_at,
            "stopping": stopping,
            "busy": busy,
            "consuming": consuming,
            "used": self.device.used_bytes(),
        }
        with connection.cursor() as cursor:
            cursor.execute(_BEAT, values)
            row = cursor.fetchone()
        if row:
            [self.drain_requested] = row
        return row is not None

    def report(self, engines: list[EngineState]) -> None:
        for engine in engines:
            engine.worker = self._worker
        self._worker.engines.exclude(model__in=[engine.model_id for engine in engines]).delete()
        try:
            EngineState.objects.bulk_create(
                engines,
                update_conflicts=True,
                unique_fields=("worker", "model"),
                update_fields=_REPORTED,
            )
        except IntegrityError:
            return  # a model was deleted just now, and the next report leaves it out

    def leave(self, error: str) -> None:
        if self._ours.update(state=Worker.State.STOPPED, error=clean_text(error)):
            self._worker.engines.all().delete()


def _wait_until_free(name: str) -> None:
    beats = Worker.objects.live().filter(name=name).values_list("heartbeat_at", flat=True)
    if (seen := beats.first()) is None:
        return
    until = time.monotonic() + SILENT_BEATS * settings.HEARTBEAT_SECONDS
    while time.monotonic() < until:
        time.sleep(0.1)
        if beats.first() not in (None, seen):
            message = f"A worker named {name!r} is running. Give this one another with --name."
            raise Conflict("name_in_use", message)
