"""Redis itself, for the short commands that do not go through Celery."""

from functools import cache

import redis
from django.conf import settings
from redis.backoff import NoBackoff
from redis.retry import Retry


@cache
def broker() -> redis.Redis:
    """Fails fast. Its one retry replaces a connection that a restart of Redis has closed."""
    return redis.Redis.from_url(
        settings.REDIS_URL,
        socket_connect_timeout=1,
        socket_timeout=1,
        retry=Retry(NoBackoff(), 1),
    )
