"""A worker process: Celery's consumer on one thread, the pump on the main one."""

import logging
import platform
import re
import signal
import socket
import sys

import torch

from appliance.celery import consume, worker_queue
from appliance.worker.presence import Presence
from appliance.worker.pump import Pump
from inference.errors import InvalidInput

logger = logging.getLogger(__name__)

# An engine gives up the interpreter at every torch call, and would wait 5 ms to get it back.
SWITCH_SECONDS = 0.0005


def run_worker(device: str, name: str | None) -> str | None:
    """Serves until SIGTERM or SIGINT has drained it, or until a fault, which it returns."""
    device, device_name = _find_device(device)
    name = name or f"{socket.gethostname()}-{device.replace(':', '')}"
    sys.setswitchinterval(SWITCH_SECONDS)
    presence = Presence(name, device, device_name)
    # The tasks only ring the doorbell, so they run on the consumer's own thread.
    pump = Pump(presence, consume(worker_queue(name), pool="solo"))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: pump.drain())
    logger.info("Worker %s is running on %s (%s)", name, device, device_name)
    return pump.run()


def _find_device(wanted: str) -> tuple[str, str]:
    count = 0 if wanted == "cpu" else torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not count):
        return "cpu", f"{platform.machine()} CPU"
    found = re.fullmatch(r"auto|cuda(?::(\d+))?", wanted)
    if not found:
        raise InvalidInput("--device", f"must be auto, cpu, cuda or cuda:N, not {wanted!r}")
    index = int(found[1] or 0)
    if index >= count:
        raise InvalidInput("--device", f"there is no {wanted}: torch sees {count} GPUs")
    return f"cuda:{index}", torch.cuda.get_device_name(index)
