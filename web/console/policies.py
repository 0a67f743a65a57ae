from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from appliance import configuration
from appliance.models import CachePolicy, EngineState
from appliance.storage_urls import redact, restore
from web.console.flushing import FlushActions
from web.console.parts import engine_table


class PolicyForm(forms.ModelForm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.initial["storage_url"] = redact(self.instance.storage_url)

    def clean_storage_url(self) -> str:
        return restore(self.cleaned_data["storage_url"], self.instance.storage_url)


@admin.register(CachePolicy)
class CachePolicyAdmin(FlushActions):
    models_lookup = "policy"
    form = PolicyForm
    list_display = ("name", "version", "eviction_policy", "write_policy", "host_tokens", "storage")
    change_form_outer_before_template = "console/engines.html"
    fieldsets = (
        (None, {"fields": ("name",)}),
        (
            "Policies",
            {
                "description": "Workers apply these within seconds, and keep their cache.",
                "fields": (
                    "eviction_policy",
                    "write_policy",
                    "prefetch_policy",
                    "prefetch_timeout_base",
                    "prefetch_timeout_per_ki_token",
                ),
            },
        ),
        (
            "Tiers",
            {
                "description": "After a change here, workers finish their jobs and reload.",
                "fields": (
                    "page_size",
                    "device_tokens",
                    "host_tokens",
                    "storage_url",
                    "events_endpoint",
                ),
            },
        ),
    )

    def storage(self, policy: CachePolicy) -> str:
        return redact(policy.storage_url) or "-"

    def get_fieldsets(self, request: HttpRequest, obj: CachePolicy | None = None) -> Any:
        if obj is None or self.has_change_permission(request, obj):
            return self.fieldsets
        # A read-only page shows a field's stored value, secret and all, not the form's.
        return [
            (title, {"fields": [name.replace("storage_url", "storage") for name in part["fields"]]})
            for title, part in self.fieldsets
        ]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], **options: Any
    ) -> Any:
        if policy := options["obj"]:
            context["engines"] = engine_table(EngineState.objects.live().under(policy))
        return super().render_change_form(request, context, **options)

    def save_model(self, request: HttpRequest, obj: CachePolicy, form: Any, change: bool) -> None:
        configuration.save_policy(obj, author=f"user {request.user}")
