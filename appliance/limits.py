"""What a key may ask for just now: its request rate, its token quota and its place in the queue."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import F, Q, Sum
from django.db.models.functions import Greatest, Now
from django.utils import timezone

from appliance.errors import OverLimit
from appliance.models import ApiKey, ModelConfig
from appliance.sql import run_sql

MINUTE = timedelta(minutes=1)
BUSY_SECONDS = 5  # the advice when what is needed is for some jobs to finish

# Unfinished jobs, but not the lines of batches. An index holds just these.
_LIVE = "appliance_job WHERE status IN ('queued', 'running') AND feed > 0"
_WAITING = f"""
SELECT count(*), count(*) FILTER (WHERE key_id = %(key)s) FROM {_LIVE} AND model_id = %(model)s
"""
_PROMISED = f"""
SELECT coalesce(sum(prompt_tokens + coalesce((options ->> 'max_tokens')::bigint, 0)), 0)
FROM {_LIVE} AND key_id = %(key)s
"""


def count_request(key: ApiKey) -> None:
    """Lets a minute's requests through at once, and after them one at the key's rate."""
    if key.requests_per_minute is None:
        return
    share = timedelta(microseconds=60_000_000 // key.requests_per_minute)
    has_room = Q(rate_clock=None) | Q(rate_clock__lte=Now() + (MINUTE - share))
    row = ApiKey.objects.filter(pk=key.pk)
    if not row.filter(has_room).update(rate_clock=Greatest("rate_clock", Now()) + share):
        ahead = row.values_list(F("rate_clock") - Now(), flat=True).get()
        message = f"This key may make {key.requests_per_minute:,} requests a minute."
        raise OverLimit("rate_limit_exceeded", message, (ahead + share - MINUTE).total_seconds())


def tokens_used(key: ApiKey) -> int:
    """By its finished jobs, in the current quota period."""
    days = key.usage.filter(day__gte=_period(key)[0].date())
    return days.aggregate(used=Sum(F("prompt_tokens") + F("completion_tokens"), default=0))["used"]


def check_quota(key: ApiKey) -> None:
    if key.token_quota is not None:
        _tokens_left(key, key.token_quota)


def check_room(key: ApiKey | None, model: ModelConfig, count: int) -> None:
    """For `count` new jobs. With a quota, call it in the transaction that saves them."""
    if key and key.token_quota is not None:
        # Jobs that arrive together take turns, so that each sees what the others may use.
        ApiKey.objects.select_for_update(no_key=True).values("pk").get(pk=key.pk)
        # Read before the usage: a job that finishes in between counts twice, not never.
        [(promised,)] = run_sql(_PROMISED, key=key.pk)
        if promised >= _tokens_left(key, key.token_quota):
            message = "This key's unfinished jobs may use all that is left of its token quota."
            raise OverLimit("insufficient_quota", message, BUSY_SECONDS)

    most = settings.MAX_QUEUED_JOBS
    [(waiting, own)] = run_sql(_WAITING, model=model.pk, key=key and key.pk)
    if waiting + count > most:
        message = f"The queue of {model.name!r} is full: it holds {most:,} unfinished jobs."
        raise OverLimit("queue_full", message, BUSY_SECONDS)
    # Half is kept for the others.
    if key and not key.is_admin and own + count > (share := max(most // 2, 1)):
        message = f"One key may have {share:,} unfinished jobs for a model."
        raise OverLimit("queue_full", message, BUSY_SECONDS)


def _tokens_left(key: ApiKey, quota: int) -> int:
    if (used := tokens_used(key)) >= quota:
        message = f"This key has used {used:,} of its {quota:,} tokens a {key.quota_period}."
        renewal = _period(key)[1] - timezone.now()
        raise OverLimit("insufficient_quota", message, renewal.total_seconds())
    return quota - used


def _period(key: ApiKey) -> tuple[datetime, datetime]:
    today = timezone.now().replace(hour=0, minute=0, second=0, microsecond=0)
    if key.quota_period == "day":
        return today, today + timedelta(days=1)
    first = today.replace(day=1)
    return first, (first + timedelta(days=31)).replace(day=1)
