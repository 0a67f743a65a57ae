"""A policy's storage URL: keeping its secrets out of sight, and its pages out of the broker."""

import re
from urllib.parse import unquote, urlsplit

import redis
from django.conf import settings

from inference.errors import InvalidInput

HIDDEN = "***"
REDIS_SCHEMES = ("redis", "rediss", "valkey", "valkeys", "unix")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Greedy up to the last @, since people paste passwords that hold an unescaped / or @.
_SECRET = re.compile(
    r"^(?!file:)(?:[\w+.-]+://)?(?:[^:/@]*:)?(?P<login>.+)(?=@)"
    r"|[?&][\w-]*(?:pass|secret|token|key|auth)[\w-]*=(?P<query>[^&]+)",
    re.IGNORECASE,
)


def redact(url: str) -> str:
    def hide(found: re.Match[str]) -> str:
        return found[0].removesuffix(found["login"] or found["query"]) + HIDDEN

    return _SECRET.sub(hide, url)


def scrub(text: str, url: str | None) -> str:
    """`text` without the secrets of `url`, wherever a library may have quoted them."""
    for found in _SECRET.finditer(url or ""):
        secret = found["login"] or found["query"]
        text = text.replace(secret, HIDDEN).replace(unquote(secret), HIDDEN)
    return text


def restore(given: str, stored: str) -> str:
    """Lets a URL that was read redacted be sent back unchanged."""
    return stored if given == redact(stored) else given


def check_storage_url(url: str) -> None:
    if any(HIDDEN in (found["login"], found["query"]) for found in _SECRET.finditer(url)):
        raise InvalidInput("storage_url", f"has changed, so write its secret in place of {HIDDEN}")
    if url.partition(":")[0].lower() in REDIS_SCHEMES and _is_broker(url):
        raise InvalidInput(
            "storage_url",
            "is the Redis that carries jobs, where evicting pages would lose messages; "
            "give the cache a server of its own, not just another database number",
        )


def _is_broker(url: str) -> bool:
    url = re.sub("^valkey", "redis", url, flags=re.IGNORECASE)
    try:
        if _address(url) == _address(settings.REDIS_URL):
            return True
    except ValueError:
        raise InvalidInput("storage_url", "must look like redis://:password@host:6379") from None
    # One server can have many addresses, but has one run id.
    theirs = _run_id(url)
    return theirs is not None and theirs == _run_id(settings.REDIS_URL)


def _address(url: str) -> tuple[str | None, int | None]:
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return unquote(parts.path), None
    return "localhost" if parts.hostname in _LOOPBACK else parts.hostname, parts.port or 6379


def _run_id(url: str) -> str | None:
    # The query holds the store's own options, which redis-py would refuse.
    address = url.partition("?")[0]
    try:
        with redis.Redis.from_url(address, socket_connect_timeout=1, socket_timeout=1) as client:
            return client.info("server").get("run_id")
    except (redis.RedisError, ValueError):
        return None
