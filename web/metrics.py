"""Prometheus metrics. Workers report to Postgres, so any web process serves those of all."""

from collections.abc import Iterator
from typing import Literal

from django.db.models import Count, Min
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.http import require_safe
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from appliance.models import EngineState, Job, ModelConfig, Worker
from inference.cache.config import GAUGES

PREFIX = "maskfall_"

Kind = Literal["gauge", "counter"]

# Field of EngineStats -> the metric
_ENGINE: dict[str, tuple[Kind, str, str]] = {
    "running": ("gauge", "num_running_reqs", "Requests in the batch"),
    "waiting": ("gauge", "num_waiting_reqs", "Requests that an engine holds and has not admitted"),
    "passes": ("counter", "passes", "Forward passes"),
    "pass_seconds": ("counter", "pass_seconds", "Time spent in forward passes"),
    "denoise_passes": ("counter", "denoise_passes", "Denoising passes, summed over requests"),
    "filled_tokens": ("counter", "filled_tokens", "Masks filled"),
    "blocks": ("counter", "blocks", "Blocks finished"),
    "encoded_tokens": ("counter", "encoded_tokens", "Final tokens encoded"),
    "preemptions": ("counter", "preemptions", "Requests that gave up their pages"),
}
# Total of an engine's results -> the metric, and the label for what follows the colon in its key
_TOTALS = {
    "requests": ("num_requests", "Finished requests", "finish_reason"),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished requests", None),
    "generation_tokens": ("generation_tokens", "Output tokens of finished requests", None),
    "cached_tokens": ("cached_tokens", "Prompt tokens reused", "cache_source"),
    "missed_tokens": ("missed_tokens", "Prompt tokens computed", "reason"),
}


class _Families(dict[str, Metric]):
    def add(self, kind: Kind, name: str, about: str, value: float, /, **labels: str) -> None:
        family = self.setdefault(name, Metric(PREFIX + name, about, kind))
        family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels, value)


class ApplianceCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        families = _Families()
        _add_queues(families)
        for worker in Worker.objects.all():
            about = "1 while a worker sends heartbeats"
            families.add("gauge", "worker_up", about, worker.is_live(), worker=worker.name)
        for engine in EngineState.objects.live().select_related("worker", "model"):
            _add_engine(families, engine)
        yield from families.values()


def _add_queues(families: _Families) -> None:
    queued = Job.objects.filter(status=Job.Status.QUEUED).order_by().values_list("model")
    queues = {pk: rest for pk, *rest in queued.annotate(Count("pk"), Min("created_at"))}
    now = timezone.now()
    for pk, name in ModelConfig.objects.values_list("pk", "name"):
        depth, oldest = queues.get(pk, (0, now))
        age = max((now - oldest).total_seconds(), 0)
        families.add("gauge", "num_queue_reqs", "Queued jobs", depth, model_name=name)
        families.add("gauge", "queue_age_seconds", "Of the oldest queued job", age, model_name=name)


def _add_engine(families: _Families, engine: EngineState) -> None:
    labels = {"model_name": engine.model.name, "worker": engine.worker.name}
    ready = engine.state == EngineState.State.READY
    families.add("gauge", "engine_ready", "1 while an engine takes jobs", ready, **labels)
    families.add("gauge", "policy_version", "The one in force", engine.policy_version, **labels)
    for field in _ENGINE.keys() & engine.stats.keys():
        families.add(*_ENGINE[field], engine.stats[field], **labels)
    for key, value in engine.totals.items():
        total, _, detail = key.partition(":")
        if total in _TOTALS:  # a worker may be of a later release
            name, about, label = _TOTALS[total]
            more = {label: detail} if label else {}
            families.add("counter", name, about, value, **labels, **more)
    for tier, measures in engine.stats.get("cache", {}).items():
        for measure, value in measures.items():
            kind: Kind = "gauge" if measure in GAUGES else "counter"
            about = f"{measure.replace('_', ' ').capitalize()} of a cache tier"
            families.add(kind, f"cache_{measure}", about, value, **labels, tier=tier)


_registry = CollectorRegistry()
_registry.register(ApplianceCollector())


@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    return HttpResponse(generate_latest(_registry), content_type=CONTENT_TYPE_LATEST)
