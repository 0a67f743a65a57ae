"""Cancels the jobs of a client that has gone, at whatever point of its request it went."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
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

EXIT = "maskfall.exit"


@dataclass
class _Exit:
    reached: asyncio.Event = field(default_factory=asyncio.Event)
    duties: list["asyncio.Task[None]"] = field(default_factory=list)


def with_exits(app: App) -> App:
    """Django only cancels a view or its stream, and a disconnect can fall between the two."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        exit = _Exit()

        async def listen() -> dict[str, Any]:
            message = await receive()
            if message["type"] == "http.disconnect":
                exit.reached.set()
            return message

        try:
            await app(scope | {EXIT: exit}, listen, send)
        finally:
            exit.reached.set()
            await asyncio.gather(*exit.duties)

    return wrapped


async def tie_to_request(request: HttpRequest, making: Awaitable[Follower]) -> Follower:
    """Whatever the follower has not seen finish when the request ends is cancelled."""
    exit: _Exit = request.scope[EXIT]  # type: ignore[attr-defined]
    made = asyncio.ensure_future(making)
    exit.duties.append(asyncio.create_task(_cancel_at(exit, made)))
    return await asyncio.shield(made)


async def _cancel_at(exit: _Exit, made: "asyncio.Future[Follower]") -> None:
    await exit.reached.wait()
    await asyncio.wait([made])
    if made.cancelled() or made.exception() or not (ids := made.result().unfinished):
        return
    try:
        await query(cancel_jobs, Job.objects.filter(pk__in=ids))
    except (OperationalError, InterfaceError) as error:
        logger.warning("Jobs %s run on, since Postgres is unreachable: %s", ids, error)
