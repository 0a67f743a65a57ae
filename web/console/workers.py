from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from unfold.admin import ModelAdmin

from appliance.models import Worker
from web.console import navigation
from web.console.parts import badge, engine_table


@admin.register(Worker)
class WorkerAdmin(ModelAdmin):
    list_display = ("name", "standing", "device", "device_name", "models", "heartbeat_at")
    fields = (
        "standing",
        "error",
        "hostname",
        "pid",
        "device",
        "device_name",
        "started_at",
        "heartbeat_at",
    )
    change_form_outer_before_template = "console/engines.html"

    @admin.display(description="Status")
    def standing(self, worker: Worker) -> str:
        return badge(worker.status())

    def models(self, worker: Worker) -> str:
        engines = worker.engines.live().select_related("model")
        return ", ".join(f"{engine.model} ({engine.state})" for engine in engines) or "-"

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], **options: Any
    ) -> Any:
        context["engines"] = engine_table(options["obj"].engines.live())
        return super().render_change_form(request, context, **options)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Worker | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Worker | None = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.is_live())


navigation.add_list("Serving", 20, "Workers", icon="memory", model=Worker)
