"""API keys: making, recognising and revoking them."""

from django.db.models import QuerySet
from django.db.models.functions import Now

from appliance.models.key import ApiKey, digest_of


def create_key(key: ApiKey, secret: str | None = None) -> str:
    """Saves the key and returns its secret, of which only a hash is kept."""
    secret = key.set_secret(secret)
    key.full_clean()
    key.save()
    return secret


def find_key(secret: str) -> ApiKey | None:
    """None unless the key is active."""
    key = ApiKey.objects.filter(digest=digest_of(secret)).first()
    return key if key and key.status() == "active" else None


def revoke_keys(keys: QuerySet[ApiKey]) -> int:
    return keys.filter(revoked_at=None).update(revoked_at=Now())
