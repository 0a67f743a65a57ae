from typing import Any

from django.contrib import admin
from django.db.models import JSONField
from django.http import HttpRequest
from unfold.widgets import UnfoldAdminTextareaWidget, UnfoldAdminTextInputWidget

from appliance import configuration
from appliance.models import CachePolicy, ModelConfig
from web.console import navigation
from web.console.flushing import FlushActions
from web.console.parts import badge, engine_news, engine_table, link


@admin.register(ModelConfig)
class ModelConfigAdmin(FlushActions):
    models_lookup = "pk"
    list_display = ("name", "state", "source", "cache_policy", "details")
    search_fields = ("name", "source")
    change_form_outer_before_template = "console/engines.html"
    formfield_overrides = {JSONField: {"widget": UnfoldAdminTextareaWidget(attrs={"rows": 2})}}
    fieldsets = (
        (
            None,
            {"fields": ("name", "source", "revision", "adapter", "policy", "enabled", "workers")},
        ),
        ("Decoding", {"fields": ("decoding", "block_size", "context_length")}),
        ("Precision", {"fields": ("dtype", "weight_dtype", "kv_dtype")}),
        ("Capacity", {"fields": ("memory_fraction", "max_running_requests", "max_pass_tokens")}),
        ("Kernels", {"fields": ("kernels", "attention", "cuda_graphs")}),
    )

    @admin.display(description="Status")
    def state(self, model: ModelConfig) -> str:
        return badge(model.status())

    @admin.display(ordering="policy__name")
    def cache_policy(self, model: ModelConfig) -> str:
        return link(model.policy)

    def details(self, model: ModelConfig) -> str:
        return "; ".join(f"{e.worker}: {engine_news(e)}" for e in model.live_engines()) or "-"

    def get_form(self, request: HttpRequest, obj: Any = None, **options: Any) -> Any:
        widgets = {"workers": UnfoldAdminTextInputWidget()}
        return super().get_form(request, obj, widgets=widgets, **options)

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        default = CachePolicy.objects.filter(name="default").first()
        return {"policy": default} | super().get_changeform_initial_data(request)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], **options: Any
    ) -> Any:
        if model := options["obj"]:
            context["engines"] = engine_table(model.live_engines())
        return super().render_change_form(request, context, **options)

    def save_model(self, request: HttpRequest, obj: ModelConfig, form: Any, change: bool) -> None:
        configuration.save_model(obj)

    def delete_model(self, request: HttpRequest, obj: ModelConfig) -> None:
        configuration.delete_model(obj)


navigation.add_list("Serving", 10, "Models", icon="deployed_code", model=ModelConfig)
