"""Pieces that several pages show."""

from collections.abc import Iterable
from typing import Any

from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from appliance.models import EngineState

_COLOURS = {
    "success": ("ready", "succeeded", "active"),
    "info": ("loading", "running"),
    "warning": ("draining", "waiting", "queued"),
    "danger": ("failed", "lost"),
}


def badge(state: str) -> SafeString:
    colour = next((colour for colour, states in _COLOURS.items() if state in states), None)
    return render_to_string("unfold/helpers/label.html", {"text": state, "variant": colour})


def link(row: Any, text: object = None) -> SafeString:
    url = reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])
    return format_html('<a class="text-link" href="{}">{}</a>', url, text or row)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]], *, empty: str) -> SafeString:
    # As text, since the template takes a 0 for a missing cell.
    cells = [[format_html("{}", cell) for cell in row] for row in rows]
    if not cells:
        return format_html('<p class="text-subtle">{}</p>', empty)
    context = {"table": {"headers": list(headers), "rows": cells}}
    return render_to_string("unfold/components/table.html", context)


def engine_table(engines: Iterable[EngineState]) -> SafeString:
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
    headers = ("Model", "Worker", "State", "Policy in force", "Details")
    return table(headers, rows, empty="No worker has an engine for this yet.")


def engine_news(engine: EngineState) -> str:
    if engine.error:
        return engine.error
    if progress := engine.progress:
        share = progress["done"] / max(progress["total"], 1)
        return f"{progress['stage'].replace('_', '-').capitalize()}: {share:.0%}"
    if engine.pool_tokens:
        return f"{engine.jobs} of {engine.capacity} jobs; a pool of {engine.pool_tokens:,} tokens"
    return "Starting"
