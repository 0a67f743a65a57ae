from datetime import datetime
from typing import Any

from django.shortcuts import get_object_or_404
from ninja import Router, Schema, Status
from pydantic import Field

from appliance import keys
from appliance.models import ApiKey
from appliance.strict import Strict
from web.api.editing import assign
from web.auth import KeyedRequest

router = Router()


class KeyIn(Strict):
    name: str
    is_admin: bool = False
    cache_namespace: str | None = Field(None, description="By default, one of its own")


class KeyOut(Schema):
    id: int
    name: str
    prefix: str
    is_admin: bool
    cache_namespace: str
    created_at: datetime
    revoked_at: datetime | None


class NewKeyOut(KeyOut):
    secret: str = Field(description="Shown only here")


class KeyList(Schema):
    data: list[KeyOut]


@router.get("", response=KeyList)
def list_keys(request: KeyedRequest) -> dict[str, Any]:
    return {"data": ApiKey.objects.all()}


@router.post("", response={201: NewKeyOut})
def create_key(request: KeyedRequest, body: KeyIn) -> Status[dict[str, Any]]:
    key = ApiKey()
    assign(key, body.model_dump())
    secret = keys.create_key(key)
    return Status(201, KeyOut.from_orm(key).model_dump() | {"secret": secret})


@router.post("/{int:id}/revoke", response=KeyOut)
def revoke_key(request: KeyedRequest, id: int) -> ApiKey:
    keys.revoke_keys(ApiKey.objects.filter(pk=id))
    return get_object_or_404(ApiKey, pk=id)
