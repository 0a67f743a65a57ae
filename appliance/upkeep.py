"""Housekeeping that `beat` does every few seconds."""

from django.conf import settings

from appliance import retention, series
from appliance.batches import files, lifecycle


def tend() -> None:
    series.record_queues()
    series.prune()
    retention.apply_retention(settings.KEEP_TEXT_DAYS, settings.KEEP_JOBS_DAYS)
    files.purge()
    if settings.KEEP_JOBS_DAYS is not None:
        lifecycle.prune(settings.KEEP_JOBS_DAYS)
