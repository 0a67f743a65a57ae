import hashlib
import secrets

from django.db import models

from appliance.models.fields import plain_name

PREFIX_LENGTH = 8


def private_namespace() -> str:
    return secrets.token_hex(16)


def digest_of(secret: str) -> str:
    # A secret is long and random, so a fast hash is enough, and it allows a lookup by index.
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiKey(models.Model):
    name = models.CharField(max_length=100, help_text="Who or what uses it.")
    prefix = models.CharField(max_length=PREFIX_LENGTH, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    is_admin = models.BooleanField(
        "administrator",
        default=False,
        help_text="May manage models, policies, workers and keys, and see every job.",
    )
    cache_namespace = models.CharField(
        max_length=100,
        default=private_namespace,
        validators=[plain_name],
        help_text="Only keys with the same namespace reuse each other's cached prompts.",
    )
    created_at = models.DateTimeField(auto_now_add=True)
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        ordering = ("-id",)
        verbose_name = "API key"

    def __str__(self) -> str:
        return self.name

    def set_secret(self, secret: str | None = None) -> str:
        """Returns the secret, which cannot be had again."""
        secret = secret or f"mf-{secrets.token_urlsafe(32)}"
        self.prefix = secret[: min(PREFIX_LENGTH, len(secret) // 4)]
        self.digest = digest_of(secret)
        return secret
