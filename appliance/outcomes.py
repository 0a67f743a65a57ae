"""How a job ended, as columns of its row: answer, receipt and performance dump."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from appliance.errors import error_code
from appliance.models import Job
from appliance.storable import clean_text, pack_uint32, unpack_uint32
from inference.errors import InvalidInput
from inference.perf_dump import perf_dump
from inference.results import FinishReason, Result

MAX_STEP_MICROSECONDS = 2**32 - 1


class Attempt(NamedTuple):
    """One worker's hold on one job."""

    job_id: int
    number: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    attempt: Attempt
    status: Job.Status
    error: dict[str, str | None] | None = None
    text: str = ""
    output_ids: bytes | None = None
    finish_reason: str = ""
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0
    receipt: dict[str, Any] | None = None
    page_keys: bytes | None = None
    paging: dict[str, int] | None = None
    perf_dump: dict[str, Any] | None = None
    step_times: bytes | None = None


def job_error(code: str, message: str, param: str | None = None) -> dict[str, str | None]:
    return {"code": code, "message": clean_text(message), "param": param and clean_text(param)}


DEADLINE_ERROR = job_error("deadline_exceeded", "The job did not finish before its deadline.")


def refused(attempt: Attempt, error: InvalidInput) -> Outcome:
    reason = job_error(error_code(error), str(error), error.field)
    return Outcome(attempt=attempt, status=Job.Status.FAILED, error=reason)


def answered(
    attempt: Attempt,
    result: Result,
    waited_ms: float,
    origin: dict[str, Any],
    paging: dict[str, int],
) -> Outcome:
    """`waited_ms` were spent in Postgres's queue; `origin` says what ran the job."""
    status = {
        FinishReason.CANCELLED: Job.Status.CANCELLED,
        FinishReason.DEADLINE: Job.Status.FAILED,
    }.get(result.finish_reason, Job.Status.SUCCEEDED)
    stage_ms = result.stage_ms | {"queued": result.stage_ms["queued"] + waited_ms}
    first_block_ms = result.first_block_ms and round(result.first_block_ms + waited_ms, 3)
    receipt = {
        "cached_tokens": result.cached_tokens,
        "computed_tokens": sum(result.missed_tokens.values()),
        "missed_tokens": result.missed_tokens,
        "time_ms": {stage: round(ms, 3) for stage, ms in stage_ms.items()},
        "first_block_ms": first_block_ms,
        "denoise_passes": result.denoise_passes,
        "encode_passes": result.encode_passes,
        "preemptions": result.preemptions,
        **origin,
    }
    stepless = replace(
        result, request_id=str(attempt.job_id), stage_ms=stage_ms, denoise_steps_ms=[]
    )
    steps = [min(round(ms * 1000), MAX_STEP_MICROSECONDS) for ms in result.denoise_steps_ms]
    return Outcome(
        attempt=attempt,
        status=status,
        error=DEADLINE_ERROR if status == Job.Status.FAILED else None,
        text=clean_text(result.text),
        output_ids=pack_uint32(result.output_ids),
        finish_reason=result.finish_reason,
        prompt_tokens=result.prompt_tokens,
        completion_tokens=len(result.output_ids),
        cached_tokens=sum(result.cached_tokens.values()),
        receipt=receipt,
        page_keys=result.page_keys,
        paging=paging,
        perf_dump=perf_dump(stepless, meta=origin),
        step_times=pack_uint32(steps),
    )


def full_perf_dump(job: Job) -> dict[str, Any] | None:
    """The dump with its steps, which are stored packed because they would dwarf the row."""
    if job.perf_dump is None or job.step_times is None:
        return None
    times = enumerate(unpack_uint32(job.step_times))
    steps = [{"step": step, "duration_ms": micros / 1000} for step, micros in times]
    return job.perf_dump | {"denoise_steps_ms": steps}
