"""Loading, unloading and switching models. None of it loses a job."""

from django.db import transaction

from appliance.configuration import save_model
from appliance.errors import Conflict
from appliance.models import ModelConfig


def load_model(model: ModelConfig) -> None:
    """Also makes workers retry a load that failed."""
    _change(model, enabled=True)


def unload_model(model: ModelConfig) -> None:
    """New jobs are refused, running ones finish, and queued ones wait for the next load."""
    _change(model, enabled=False, finishes_queue=False)


def drain_model(model: ModelConfig) -> None:
    """New jobs are refused, and it unloads once the queued ones have finished too."""
    _change(model, enabled=False, finishes_queue=True)


@transaction.atomic
def switch_models(old: ModelConfig, new: ModelConfig) -> None:
    """Drains `old`, and each of its workers then loads `new`, which takes jobs from now."""
    if new == old or new.engines.live().exclude(state="failed").exists():
        raise Conflict("model_loaded", f"{new} is loaded already. Drain {old} instead.")
    drain_model(old)
    _change(new, enabled=True, workers=old.workers, replaces=old)


@transaction.atomic
def _change(model: ModelConfig, **fields: object) -> None:
    stored = ModelConfig.objects.select_for_update(no_key=True).get(pk=model.pk)
    for name, value in fields.items():
        setattr(stored, name, value)
    save_model(stored)
