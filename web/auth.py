"""API keys as bearer tokens."""

from django.db import connection
from django.http import HttpRequest
from ninja.errors import AuthorizationError
from ninja.security import HttpBearer

from appliance.keys import find_key
from appliance.limits import count_request
from appliance.models import ApiKey


class KeyedRequest(HttpRequest):
    auth: ApiKey


class AnyKey(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> ApiKey | None:
        try:
            if key := find_key(token.strip()):
                count_request(key)
            return key
        finally:
            connection.close()  # back to the pool: the view may go on to wait for a job


class AdministratorKey(AnyKey):
    def authenticate(self, request: HttpRequest, token: str) -> ApiKey | None:
        key = super().authenticate(request, token)
        if key and not key.is_admin:
            raise AuthorizationError(message="This route needs an administrator's key.")
        return key
