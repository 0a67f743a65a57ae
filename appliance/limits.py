"""What a key may ask for just now: its request rate, its token quota and its place in the queue."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import BigIntegerField, Count, F, Q, QuerySet, Sum
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Coalesce, Greatest, Now
from django.utils import timezone

from appliance.errors import OverLimit
from appliance.models import ApiKey, Job, ModelConfig
from appliance.models.job import UNFINISHED

MINUTE = timedelta(minutes=1)
BUSY_SECONDS = 5  # the advice when what is needed is for some jobs to finish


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
        limit = Coalesce(Cast(KT("options__max_tokens"), BigIntegerField()), 0)
        tokens = Sum(F("prompt_tokens") + limit, default=0, output_field=BigIntegerField())
        # Read before the usage: a job that finishes in between counts twice, not never.
        promised = _live().filter(key=key).aggregate(tokens=tokens)["tokens"]
        if promised >= _tokens_left(key, key.token_quota):
            message = "This key's unfinished jobs may use all that is left of its token quota."
            raise OverLimit("insufficient_quota", message, BUSY_SECONDS)

    most = settings.MAX_QUEUED_JOBS
    counts = _live().filter(model=model).aggregate(all=Count("*"), own=Count("key", Q(key=key)))
    if counts["all"] + count > most:
        message = f"The queue of {model.name!r} is full: it holds {most:,} unfinished jobs."
        raise OverLimit("queue_full", message, BUSY_SECONDS)
    # Half is kept for the others.
    if key and not key.is_admin and counts["own"] + count > (share := max(most // 2, 1)):
        message = f"One key may have {share:,} unfinished jobs for a model."
        raise OverLimit("queue_full", message, BUSY_SECONDS)


def _live() -> QuerySet[Job]:
    """Unfinished jobs, but not the lines of batches. An index holds just these."""
    return Job.objects.filter(status__in=UNFINISHED, feed__gt=0)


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
