"""Whether this process is alive, and whether the appliance can serve a job now."""

from functools import cache

import redis
from django.conf import settings
from django.db import Error as DatabaseError
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from appliance.models import EngineState


@require_safe
async def healthz(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


@require_safe
def readyz(request: HttpRequest) -> JsonResponse:
    checks = {"database": True, "broker": True, "model": False}
    try:
        checks["model"] = EngineState.objects.ready().exists()
    except DatabaseError:
        checks["database"] = False
    try:
        _broker().ping()
    except redis.RedisError:
        checks["broker"] = False
    ready = all(checks.values())
    report = {"status": "ok" if ready else "unavailable", "checks": checks}
    return JsonResponse(report, status=200 if ready else 503)


@cache
def _broker() -> redis.Redis:
    return redis.Redis.from_url(settings.REDIS_URL, socket_connect_timeout=1, socket_timeout=1)
