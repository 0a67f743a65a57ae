from datetime import datetime
from typing import Annotated, Any, Literal

from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from ninja import Query, Router, Schema, Status
from pydantic import ConfigDict, Field

from appliance import jobs
from appliance.decoding import DecodingOptions
from appliance.door import Submission
from appliance.errors import Conflict
from appliance.models import ApiKey, Job
from appliance.options import OPTIONS
from appliance.outcomes import full_perf_dump
from appliance.storable import unpack_uint32
from appliance.strict import Strict, one_error
from web.auth import KeyedRequest

router = Router()

MAX_ID = 2**63 - 1


class Message(Strict):
    role: Literal["system", "user", "assistant"]
    content: str


class JobIn(DecodingOptions):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model": "starter", "messages": [{"role": "user", "content": "Hello!"}]}]
        }
    )

    model: str
    prompt: Annotated[str | list[int] | None, one_error("must be text or a list of token ids")] = (
        None
    )
    messages: list[Message] | None = Field(None, min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int = Field(0, description="Higher goes first, from -1000 to 1000")
    timeout: float | None = Field(None, description="Seconds from now to the job's deadline")
    cache_salt: str | None = Field(None, description="Only jobs with the same salt share pages")

    def submission(self) -> Submission:
        return Submission(
            options=self.model_dump(include=set(OPTIONS), exclude_none=True),
            **self.model_dump(exclude={"model", *OPTIONS}),
        )


class Usage(Schema):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int


class JobError(Schema):
    code: str
    message: str
    param: str | None


class Receipt(Schema):
    cached_tokens: dict[str, int] = Field(description="Prompt tokens reused, by tier")
    computed_tokens: int
    missed_tokens: dict[str, int] = Field(description="The computed tokens, by why they missed")
    time_ms: dict[str, float] = Field(description="Queued, loading, encoding and denoising")
    first_block_ms: float | None
    denoise_passes: int
    encode_passes: int
    preemptions: int
    worker: str
    policy: str
    policy_version: int


class JobOut(Schema):
    id: int
    model: str = Field(validation_alias="model_name")
    status: Job.Status
    text: str
    output_ids: list[int]
    finish_reason: str | None
    usage: Usage
    error: JobError | None
    receipt: Receipt | None
    options: dict[str, Any] = Field(description="The decoding options given, and the seed")
    priority: int
    attempt: int
    deadline: datetime | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @staticmethod
    def resolve_output_ids(job: Job) -> list[int]:
        return unpack_uint32(job.output_ids or b"")

    @staticmethod
    def resolve_finish_reason(job: Job) -> str | None:
        return job.finish_reason or None

    @staticmethod
    def resolve_usage(job: Job) -> dict[str, int]:
        return {
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": job.completion_tokens,
            "total_tokens": job.prompt_tokens + job.completion_tokens,
            "cached_tokens": job.cached_tokens,
        }


class JobPage(Schema):
    data: list[JobOut]
    has_more: bool


class JobFilter(Schema):
    status: Job.Status | None = None
    model: str | None = None
    after: int | None = Field(None, ge=0, le=MAX_ID, description="The last id of the page before")
    limit: int = Field(20, ge=1, le=200)


def visible_to(key: ApiKey) -> QuerySet[Job]:
    return Job.objects.all() if key.is_admin else Job.objects.filter(key=key)


def _summaries(key: ApiKey) -> QuerySet[Job]:
    return visible_to(key).defer("input", "prompt_ids", "page_keys", "perf_dump", "step_times")


@router.post("", response={202: JobOut})
def submit_job(request: KeyedRequest, body: JobIn, response: HttpResponse) -> Status[Job]:
    job = jobs.submit_job(body.model, body.submission(), request.auth)
    response["Location"] = f"{request.path}/{job.pk}"
    return Status(202, job)


@router.get("", response=JobPage)
def list_jobs(request: KeyedRequest, filters: Query[JobFilter]) -> dict[str, Any]:
    """Newest first."""
    wanted = {"status": filters.status, "model__name": filters.model, "id__lt": filters.after}
    found = _summaries(request.auth).filter(**{k: v for k, v in wanted.items() if v is not None})
    page = list(found[: filters.limit + 1])
    return {"data": page[: filters.limit], "has_more": len(page) > filters.limit}


@router.get("/{int:id}", response=JobOut)
def get_job(request: KeyedRequest, id: int) -> Job:
    return get_object_or_404(_summaries(request.auth), pk=id)


@router.post("/{int:id}/cancel", response=JobOut)
def cancel_job(request: KeyedRequest, id: int) -> Job:
    """A job that has already finished is returned as it is."""
    jobs.cancel_jobs(visible_to(request.auth).filter(pk=id))
    return get_job(request, id)


@router.get("/{int:id}/perf_dump", response=dict[str, Any])
def get_perf_dump(request: KeyedRequest, id: int) -> dict[str, Any]:
    job = get_object_or_404(visible_to(request.auth), pk=id)
    if (dump := full_perf_dump(job)) is None:
        raise Conflict(
            "no_perf_dump", f"The job is {job.status}, and no engine has reported on it."
        )
    return dump
