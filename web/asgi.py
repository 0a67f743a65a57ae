"""The ASGI application: static files straight from the installed apps, the rest from Django."""

import os
from pathlib import Path
from typing import Any

from asgiref.wsgi import WsgiToAsgi
from django.apps import apps
from django.conf import settings
from django.core.asgi import get_asgi_application
from whitenoise import WhiteNoise

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "appliance.settings")
_django = get_asgi_application()


def _not_found(environ: object, start_response: Any) -> list[bytes]:
    start_response("404 Not Found", [("Content-Type", "text/plain")])
    return [b"Not found"]


def _static_files() -> WsgiToAsgi:
    # Outside Django, since one synchronous middleware would tie a thread to every open stream.
    files = WhiteNoise(_not_found, max_age=600)
    for app in reversed(list(apps.get_app_configs())):  # so that an earlier app's file wins
        if (folder := Path(app.path, "static")).is_dir():
            files.add_files(folder, prefix=settings.STATIC_URL)
    return WsgiToAsgi(files)


_static = _static_files()


async def application(scope: Any, receive: Any, send: Any) -> None:
    handler = _static if scope["path"].startswith(settings.STATIC_URL) else _django
    await handler(scope, receive, send)
