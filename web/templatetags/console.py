from django.template import Library
from django.utils.safestring import SafeString

from appliance.models import EngineState, Job
from web.console import parts

register = Library()
register.filter(parts.badge)

RECENT_JOBS = 8


@register.simple_tag
def live_engines() -> SafeString:
    return parts.engine_table(EngineState.objects.live().select_related("worker", "model"))


@register.simple_tag
def recent_jobs() -> SafeString:
    jobs = Job.objects.only("model_name", "status", "prompt_tokens", "completion_tokens")
    rows = (
        (
            parts.link(job),
            job.model_name,
            parts.badge(job.status),
            job.prompt_tokens,
            job.completion_tokens,
        )
        for job in jobs[:RECENT_JOBS]
    )
    headers = ("Job", "Model", "Status", "Prompt tokens", "Answer tokens")
    return parts.table(headers, rows, empty="No jobs yet.")
