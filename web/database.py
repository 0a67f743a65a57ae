"""The ORM from async code, where a request that waits must hold no connection."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import connection

P = ParamSpec("P")
T = TypeVar("T")

# Fewer threads than the pool has connections, so a burst queues here and never times out there.
_quick = ThreadPoolExecutor(3, "query")
_slow = ThreadPoolExecutor(3, "slow-query")


async def query(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    run = sync_to_async(_releasing, thread_sensitive=False, executor=_quick)
    return await run(function, *args, **kwargs)


async def slow_query(function: Callable[[], T]) -> T:
    """For work such as tokenizing, which must not hold up the streams that are open."""
    return await sync_to_async(_releasing, thread_sensitive=False, executor=_slow)(function)


async def release_connection() -> None:
    """Frees the one that the request's own thread may hold, as after a login check."""
    await sync_to_async(_releasing)(lambda: None)


def _releasing(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    try:
        return function(*args, **kwargs)
    finally:
        connection.close()
