import json
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.db.models.functions import Left
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.safestring import SafeString
from unfold.admin import ModelAdmin
from unfold.paginator import InfinitePaginator

from appliance import jobs
from appliance.models import Job
from appliance.outcomes import full_perf_dump
from web.console import navigation
from web.console.job_form import JobForm
from web.console.parts import badge, table

EXCERPT_LENGTH = 60
BULKY = ("input", "prompt_ids", "text", "output_ids", "page_keys", "perf_dump", "step_times")


@admin.register(Job)
class JobAdmin(ModelAdmin):
    list_display = (
        "id",
        "state",
        "model_name",
        "answer",
        "prompt_tokens",
        "cached_tokens",
        "completion_tokens",
        "created_at",
    )
    list_filter = ("status", "model", "key")
    search_fields = ("id",)
    search_help_text = "Find a job by its id"
    actions = ("cancel",)
    # Counting, or sorting by anything but the id, would read the whole history.
    paginator = InfinitePaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    sortable_by = ()
    list_per_page = 50

    @admin.display(description="Status")
    def state(self, job: Job) -> str:
        return badge(job.status)

    def answer(self, job: Any) -> str:
        text = job.error["message"] if job.error else job.excerpt
        return text if len(text) <= EXCERPT_LENGTH else f"{text[:EXCERPT_LENGTH]}…"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        return Job.objects.defer(*BULKY).annotate(excerpt=Left("text", EXCERPT_LENGTH + 1))

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Job], term: str
    ) -> tuple[QuerySet[Job], bool]:
        if not (term := term.strip()):
            return queryset, False
        is_id = term.isdecimal() and len(term) < 19
        return queryset.filter(pk=int(term)) if is_id else queryset.none(), False

    @admin.action(description="Cancel the selected jobs", permissions=["change"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Job]) -> None:
        messages.success(request, f"Jobs cancelled: {jobs.cancel_jobs(queryset)}.")

    def has_delete_permission(self, request: HttpRequest, obj: Job | None = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.perf_dump_view)
        dump = path("<int:pk>/perf_dump/", view, name="appliance_job_perf_dump")
        return [dump, *super().get_urls()]

    def add_view(self, request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = JobForm(request.POST or None)
        if job := form.submit():
            return redirect("admin:appliance_job_change", job.pk)
        return self._page(request, "console/job_form.html", title="Submit a job", form=form)

    def change_view(self, request: HttpRequest, object_id: str, **options: Any) -> HttpResponse:
        job = self._job(request, object_id)
        may_cancel = self.has_change_permission(request, job)
        if request.method == "POST":
            if not may_cancel:
                raise PermissionDenied
            self.cancel(request, Job.objects.filter(pk=job.pk))
            return redirect(request.path)
        return self._page(
            request,
            "console/job.html",
            title=str(job),
            original=job,
            job=job,
            may_cancel=may_cancel,
            turns=job.input.get("messages") or [{"role": "prompt", "content": job.input["prompt"]}],
            facts=_facts(job),
        )

    def perf_dump_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        if (dump := full_perf_dump(self._job(request, str(pk)))) is None:
            raise Http404("No engine has reported on this job.")
        headers = {"Content-Disposition": f'attachment; filename="job-{pk}-perf.json"'}
        return JsonResponse(dump, json_dumps_params={"indent": 2}, headers=headers)

    def _job(self, request: HttpRequest, pk: str) -> Job:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return get_object_or_404(Job, pk=int(pk) if pk.isdecimal() and len(pk) < 19 else 0)

    def _page(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        context |= self.admin_site.each_context(request) | {"opts": self.opts}
        return TemplateResponse(request, template, context)


def _facts(job: Job) -> SafeString:
    facts: dict[str, object] = {
        "Model": job.model_name,
        "Submitted": f"{job.created_at:%Y-%m-%d %H:%M:%S} UTC by {job.key or 'the console'}",
        "Options": json.dumps(job.options, ensure_ascii=False),
        "Worker": f"{job.worker}, attempt {job.attempt}" if job.worker else "-",
        "Tokens": f"{job.prompt_tokens:,} in, {job.completion_tokens:,} out",
        "Finish reason": job.finish_reason or "-",
    }
    if receipt := job.receipt:
        facts |= {
            "Prompt tokens reused": _listed(receipt["cached_tokens"]),
            "Prompt tokens computed": _listed(receipt["missed_tokens"]),
            "Time (ms)": _listed(receipt["time_ms"]),
            "Passes": f"{receipt['denoise_passes']} denoising, {receipt['encode_passes']} encoding",
            "Cache policy": f"{receipt['policy']} v{receipt['policy_version']}",
        }
    return table((), facts.items(), empty="")


def _listed(amounts: dict[str, float]) -> str:
    parts = [f"{name.replace('_', ' ')} {value:,.0f}" for name, value in amounts.items() if value]
    return ", ".join(parts) or "none"


navigation.add_list("Work", 10, "Jobs", icon="list_alt", model=Job)
