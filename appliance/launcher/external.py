"""Checks the servers that the operator names, so that a wrong URL fails at once and plainly."""

import psycopg
import redis

from appliance import database, environment
from appliance.launcher.errors import LaunchError
from appliance.storage_urls import scrub


def check_postgres(url: str) -> None:
    try:
        database.connect(url).close()
    except psycopg.OperationalError as error:
        raise _unreachable("Postgres", "DATABASE_URL", str(error)) from None


def check_redis(url: str) -> None:
    client_url, _ = environment.redis_urls(url)
    try:
        with redis.Redis.from_url(client_url, socket_connect_timeout=10) as client:
            client.ping()
    except (redis.RedisError, ValueError) as error:
        raise _unreachable("Redis", "REDIS_URL", scrub(str(error), url)) from None


def _unreachable(server: str, variable: str, cause: str) -> LaunchError:
    return LaunchError(
        f"Cannot use the {server} that {variable} names: {cause.strip()}\n"
        f"Start that server, correct {variable}, or unset it to use the embedded {server}."
    )
