"""Jobs as the answer to one of OpenAI's completions, whole or in chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from appliance.models import Job

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What a request says about the form of its answer. `jobs` are its choices, in order."""

    chat: bool
    n: int = 1
    echo: bool = False
    metadata: dict[str, str] | None = None

    def body(self, jobs: Sequence[Job]) -> Json:
        """For jobs that have all succeeded."""
        choices = []
        for index, job in enumerate(jobs):
            message = {"role": "assistant", "content": job.text, "refusal": None}
            said = {"message": message} if self.chat else {"text": self._echo(job) + job.text}
            choices.append(_choice(index, said, job.finish_reason))
        body = self._head(jobs, "chat.completion") | {"choices": choices, "usage": self.usage(jobs)}
        return body | ({"metadata": self.metadata} if self.metadata else {})

    def usage(self, jobs: Sequence[Job]) -> Json:
        firsts = jobs[:: self.n]  # a prompt counts once, however many answers it has
        prompt = sum(job.prompt_tokens for job in firsts)
        completion = sum(job.completion_tokens for job in jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
        }

    def chunk(self, jobs: Sequence[Job], choices: list[Json]) -> Json:
        return self._head(jobs, "chat.completion.chunk") | {"choices": choices}

    def opening(self, index: int, job: Job) -> Json | None:
        """The first piece of a streamed choice, if anything comes before its text."""
        if self.chat:
            return _choice(index, {"delta": {"role": "assistant", "content": ""}})
        return self.piece(index, self._echo(job)) if self.echo else None

    def piece(self, index: int, text: str, finish_reason: str | None = None) -> Json:
        said = {"delta": {"content": text} if text else {}} if self.chat else {"text": text}
        return _choice(index, said, finish_reason)

    def _head(self, jobs: Sequence[Job], chat_object: str) -> Json:
        return {
            "id": f"{'chatcmpl' if self.chat else 'cmpl'}-{jobs[0].pk}",
            "object": chat_object if self.chat else "text_completion",
            "created": int(jobs[0].created_at.timestamp()),
            "model": jobs[0].model_name,
        }

    def _echo(self, job: Job) -> str:
        return job.input["prompt"] if self.echo else ""


def _choice(index: int, said: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}
