"""What the launcher does in the database. Import it only once Django is set up."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection, transaction
from django.db.models import Q

from appliance.configuration import save_model, save_policy
from appliance.launcher.data import write_private
from appliance.models import CachePolicy, EngineState, ModelConfig


def prepare(first_use: Path) -> None:
    """Migrates, and on first use makes the credentials and saves them in `first_use`."""
    call_command("migrate", interactive=False, verbosity=0)
    # The database keeps only their hashes, so they reach the disk before it commits.
    with transaction.atomic():
        output = io.StringIO()
        call_command("bootstrap", stdout=output)
        made = json.loads(output.getvalue())
        if made.pop("first_use"):
            write_private(first_use, {"version": 1, **made})


@transaction.atomic
def follow_data(old: Path) -> None:
    """Points what lay in the data folder `old` at the one in use, after a move or a restore."""
    new = settings.DATA_DIR
    if old == new:
        return
    for policy in CachePolicy.objects.all():
        start = re.match(rf"{re.escape(old.as_uri())}(?=/kv($|[/?]))", policy.storage_url)
        if start:
            policy.storage_url = new.as_uri() + policy.storage_url[start.end() :]
            save_policy(policy, author="data folder moved")
    for model in ModelConfig.objects.all():
        for field in ("source", "adapter"):
            if (path := Path(getattr(model, field))).is_relative_to(old / "models"):
                setattr(model, field, str(new / path.relative_to(old)))
                save_model(model)


def engines(workers: Mapping[str, int]) -> list[EngineState]:
    """What the workers of these names and process ids report; nothing while Postgres is away."""
    ours = Q(pk__in=[])
    for name, pid in workers.items():
        ours |= Q(worker__name=name, worker__pid=pid)
    try:
        return list(EngineState.objects.live().filter(ours).select_related("worker", "model"))
    except DatabaseError:
        return []
    finally:
        connection.close()


def is_served(name: str, workers: Iterable[str]) -> bool:
    model = ModelConfig.objects.filter(name=name).first()
    return model is not None and any(model.runs_on(worker) for worker in workers)


def disconnect() -> None:
    """Before Postgres stops, or the pool would try to reconnect and complain."""
    connection.close()
    connection.close_pool()  # type: ignore[attr-defined]
