"""Cancels the jobs of a client that has gone, at whatever point of its request it went."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest

from appliance.jobs import cancel_jobs
from appliance.models import Job
from web.database import query
from web.following import Follower

logger = logging.getLogger(__name__)

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[Any], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

EXITS = "maskfall.exits"


def with_exits(app: App) -> App:
    """Neither a view nor its stream sees every disconnect: one can fall between the two."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as exits:
            await app(scope | {EXITS: exits}, receive, send)

    return wrapped


async def tie_to_request(request: HttpRequest, making: Awaitable[Follower]) -> Follower:
    """Whatever the follower has not seen finish when the request ends is cancelled."""
    made = asyncio.ensure_future(making)
    request.scope[EXITS].push_async_callback(_cancel, made)  # type: ignore[attr-defined]
    return await asyncio.shield(made)


async def _cancel(made: "asyncio.Future[Follower]") -> None:
    await asyncio.wait([made])
    if made.cancelled() or made.exception() or not (ids := made.result().unfinished):
        return
    try:
        await query(cancel_jobs, Job.objects.filter(pk__in=ids))
    except (OperationalError, InterfaceError) as error:
        logger.warning("Jobs %s run on, since Postgres is unreachable: %s", ids, error)
