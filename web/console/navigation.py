from typing import Any

from django.http import HttpRequest
from django.urls import reverse

# Section -> (title, icon, app, model) of each list page
_PAGES = {
    "Serving": (
        ("Jobs", "list_alt", "appliance", "job"),
        ("Models", "deployed_code", "appliance", "modelconfig"),
        ("Cache policies", "layers", "appliance", "cachepolicy"),
        ("Workers", "memory", "appliance", "worker"),
    ),
    "Access": (
        ("API keys", "key", "appliance", "apikey"),
        ("People", "person", "auth", "user"),
        ("Groups", "group", "auth", "group"),
    ),
}


def sidebar(request: HttpRequest) -> list[dict[str, Any]]:
    top: list[dict[str, Any]] = [
        {"title": "Overview", "icon": "dashboard", "link": reverse("admin:index")},
        {"title": "API reference", "icon": "api", "link": reverse("api:openapi-view")},
    ]
    top[0]["active"] = request.path == top[0]["link"]
    sections: list[dict[str, Any]] = [{"items": top}]
    for section, pages in _PAGES.items():
        items = [
            {"title": title, "icon": icon, "link": reverse(f"admin:{app}_{model}_changelist")}
            for title, icon, app, model in pages
            if request.user.has_perm(f"{app}.view_{model}")
        ]
        if items:
            sections.append({"title": section, "separator": True, "items": items})
    return sections
