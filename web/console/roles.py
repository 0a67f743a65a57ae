"""Two roles. An administrator is a superuser; anyone else who may log in is read-only."""

from typing import Any

from django.contrib.auth.backends import ModelBackend


class RoleBackend(ModelBackend):
    """Decides by rule, not by stored permissions, so a new model is covered without a grant."""

    def has_perm(self, user_obj: Any, perm: str, obj: Any = None) -> bool:
        return self.has_module_perms(user_obj, "appliance") and perm.startswith("appliance.view_")

    def has_module_perms(self, user_obj: Any, app_label: str) -> bool:
        return user_obj.is_active and user_obj.is_staff and app_label == "appliance"
