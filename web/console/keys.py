from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from unfold.admin import ModelAdmin

from appliance import keys
from appliance.models import ApiKey
from web.console import navigation
from web.console.parts import badge


@admin.register(ApiKey)
class ApiKeyAdmin(ModelAdmin):
    list_display = ("name", "begins_with", "state", "is_admin", "created_at")
    fields = ("name", "is_admin", "cache_namespace")
    search_fields = ("name", "prefix")
    actions = ("revoke",)

    def begins_with(self, key: ApiKey) -> str:
        return f"{key.prefix}…"

    @admin.display(description="Status")
    def state(self, key: ApiKey) -> str:
        return badge("revoked" if key.revoked_at else "active")

    @admin.action(description="Revoke the selected keys", permissions=["change"])
    def revoke(self, request: HttpRequest, queryset: QuerySet[ApiKey]) -> None:
        messages.success(request, f"Keys revoked: {keys.revoke_keys(queryset)}.")

    def save_model(self, request: HttpRequest, obj: ApiKey, form: Any, change: bool) -> None:
        if change:
            obj.save(update_fields=self.fields)
        else:
            vars(request)["new_secret"] = keys.create_key(obj)

    def response_add(self, request: HttpRequest, obj: ApiKey, *args: Any) -> HttpResponse:
        # On a page of its own: a message would pass through a cookie or the session table.
        context = self.admin_site.each_context(request) | {
            "title": f"The key of {obj}",
            "opts": self.opts,
            "secret": vars(request)["new_secret"],
        }
        return TemplateResponse(request, "console/new_key.html", context)

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False  # its jobs name it


navigation.add_list("Access", 10, "API keys", icon="key", model=ApiKey)
