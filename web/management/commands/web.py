import os
import resource
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any

import uvicorn
from django.conf import settings
from django.core.management.base import BaseCommand
from django.db import connection

from appliance.database import require_database

WILDCARDS = ("0.0.0.0", "::")


class Command(BaseCommand):
    help = "Serves the console and the APIs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--host", default="127.0.0.1")
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        require_database()
        connection.close()  # back to the pool: this thread serves no request
        if not os.environ.get("MASKFALL_ALLOWED_HOSTS"):
            name = f"[{host}]" if ":" in host else host
            settings.ALLOWED_HOSTS.append("*" if host in WILDCARDS else name)
        # Each stream holds two sockets, and the usual soft limit is 1,024.
        with suppress(ValueError):
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        uvicorn.run(
            "web.asgi:application",
            host=host,
            port=port,
            lifespan="off",
            ws="none",
            access_log=False,
            # Or a request inherits the dead executors of the last one on its connection.
            reset_contextvars=True,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
