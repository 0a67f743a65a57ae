"""The ORM from async code, where a request that waits must hold no connection."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import connection

P = ParamSpec("P")
T = TypeVar("T")


async def query(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For quick work. It shares a few threads, so many waiting requests cannot drain the pool."""
    return await sync_to_async(_releasing, thread_sensitive=False)(function, *args, **kwargs)


async def in_own_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For work that may be slow. Also frees a connection that the request's middleware took."""
    return await sync_to_async(_releasing)(function, *args, **kwargs)


def _releasing(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    try:
        return function(*args, **kwargs)
    finally:
        connection.close()
