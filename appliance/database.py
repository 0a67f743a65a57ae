"""What each role checks before it starts."""

import os

import psycopg
from django.core.management.base import CommandError
from django.db import connection
from django.db.migrations.executor import MigrationExecutor


def require_database() -> None:
    if not (url := os.environ.get("DATABASE_URL")):
        raise CommandError(
            "Set DATABASE_URL and REDIS_URL, or use `up`, which starts both servers."
        )
    try:
        # Outside the pool, which would report only that it timed out.
        psycopg.connect(url, connect_timeout=5).close()
    except psycopg.OperationalError as error:
        raise CommandError(f"Cannot reach the Postgres of DATABASE_URL: {error}") from None
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        raise CommandError("The database is behind this release. Run the `migrate` command first.")
