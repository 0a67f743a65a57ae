"""API keys as bearer tokens."""

from typing import Any

from django.http import HttpRequest
from ninja.errors import AuthorizationError
from ninja.security import HttpBearer

from appliance.keys import find_key
from appliance.limits import count_request
from appliance.models import ApiKey
from web.database import query


class KeyedRequest(HttpRequest):
    auth: ApiKey


class AnyKey(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> ApiKey | None:
        if key := find_key(token.strip()):
            count_request(key)
        return key


class WaitingKey(AnyKey):
    """For async routes, which may wait for long and so must keep no database connection."""

    async def __call__(self, request: HttpRequest) -> Any:
        return await query(super().__call__, request)


class AdministratorKey(AnyKey):
    def authenticate(self, request: HttpRequest, token: str) -> ApiKey | None:
        key = super().authenticate(request, token)
        if key and not key.is_admin:
            raise AuthorizationError(message="This route needs an administrator's key.")
        return key
