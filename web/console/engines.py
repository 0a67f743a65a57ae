"""What workers report of their engines, for the pages of models and workers."""

from collections.abc import Iterable

from django.utils.safestring import SafeString

from appliance.models import EngineState, Worker
from web.console import words
from web.console.parts import badge, engine_news, link, meter, table


def engine_table(engines: Iterable[EngineState], *, empty: str) -> SafeString:
    rows = (
        (
            link(engine.model),
            link(engine.worker),
            badge(engine.state),
            f"{engine.policy_name} v{engine.policy_version}",
            engine_news(engine),
        )
        for engine in engines
    )
    return table(("Model", "Worker", "State", "Policy in force", "Details"), rows, empty=empty)


def memory(worker: Worker) -> str:
    if not (worker.is_live() and worker.memory_bytes):
        return words.NOTHING
    used, total = worker.memory_used_bytes, worker.memory_bytes
    return meter(used, total, f"{words.size(used)} of {words.size(total)}")
