"""The state of one request: its final tokens, its text and its timings. No torch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from inference.cache.config import TIERS
from inference.cache.handle import CacheHandle
from inference.config import Decoding
from inference.results import FinishReason, Memory, Phase, Result, TokenLogprob, Update
from inference.text.detokenizer import TextStream

STAGES = {
    Phase.WAITING: "queued",
    Phase.LOADING: "loading",
    Phase.ENCODING: "encoding",
    Phase.DENOISING: "denoising",
}


@dataclass(frozen=True)
class PartialBlock:
    """A partly denoised block, kept over a preemption so that no pass is repeated."""

    tokens: Sequence[int]  # with blanks
    passes: int
    post_passes: int
    state: object  # the denoiser's own


class Request:
    def __init__(
        self,
        id: str,
        prompt: list[int],
        decoding: Decoding,
        *,
        model_stop_ids: frozenset[int],
        text: TextStream,
        priority: int,
        arrival: int,
        cache_salt: str | None,
    ) -> None:
        assert decoding.max_new_tokens is not None
        self.id, self.decoding, self.cache_salt = id, decoding, cache_salt
        self.priority = priority
        self.rank = (-priority, arrival)  # the smallest is served first and preempted last
        self.tokens = prompt  # the prompt, then the output of every final block
        self.prompt_length = len(prompt)
        self.end = len(prompt) + decoding.max_new_tokens
        own_stops = frozenset(decoding.stop_ids or ())
        self.stop_ids = own_stops if decoding.ignore_eos else own_stops | model_stop_ids
        self.phase = Phase.WAITING
        self.result: Result | None = None

        self.logprobs: dict[int, TokenLogprob] = {}  # by position; a forced token has none
        self.prompt_logprobs: list[TokenLogprob | None] | None = None
        if decoding.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self.choice_steps: dict[int, TokenLogprob] = {}  # by place in the output
        self.choice_probability: float | None = None
        self.resumed = 0  # the leading output ids that came with the request
        self.ending: FinishReason | None = None  # if it was known before the prompt was scored

        self.handle: CacheHandle | None = None
        self.lane: int | None = None
        self.partial_block: PartialBlock | None = None

        self.denoise_steps_ms: list[float] = []
        self.saved_passes = 0
        self.encode_passes = 0
        self.preemptions = 0
        self.first_handle: CacheHandle | None = None  # the one that the receipt describes
        self.memory: dict[str, Memory] = {}
        self._text = text
        self._skipped_write_tokens = 0  # counted by the handles that it has released
        self._reported = len(prompt)  # the prompt, and the output already sent in updates
        self._page_keys: list[bytes] = []
        self._stage_ms = dict.fromkeys(STAGES.values(), 0.0)
        self._submitted = self._phase_began = time.perf_counter()
        self._first_block_ms: float | None = None

    @property
    def awaits_first_block(self) -> bool:
        return self._first_block_ms is None

    @property
    def scoring(self) -> bool:
        """Whether some of its prompt has still to be scored."""
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length

    def known_tokens(self) -> list[int]:
        """Returns its tokens up to the first that has yet to be scored."""
        return self.tokens[: len(self.prompt_logprobs or ())] if self.scoring else self.tokens

    def enter(self, phase: Phase) -> None:
        now = time.perf_counter()
        self._stage_ms[STAGES[self.phase]] += (now - self._phase_began) * 1e3
        self.phase, self._phase_began = phase, now

    def take_handle(self) -> CacheHandle | None:
        """Detaches and returns the cache handle, for the caller to release."""
        handle, self.handle = self.handle, None
        if handle is not None:
            self._page_keys = max(self._page_keys, handle.keys, key=len)
            self._skipped_write_tokens += handle.skipped_write_tokens
        return handle

    def accept(self, output: list[int]) -> tuple[str, FinishReason | None]:
        """Appends output that is final, at least up to a stop id.

        Returns the new text, and the finish reason if the request has ended.
        """
        if self._first_block_ms is None:
            self._first_block_ms = (time.perf_counter() - self._submitted) * 1e3
        return self._extend(output)

    def begin(self, resumed: list[int], forced: list[int]) -> tuple[str, FinishReason | None]:
        """Appends the output of an earlier run, then what a constraint forces after it.

        Returns their text, and any finish reason.
        """
        news = self._extend(resumed + forced)
        self.resumed = min(len(resumed), len(self.tokens) - self.prompt_length)
        return news

    def update(self, text: str) -> Update:
        """Returns an update with the output ids since the last one."""
        start, self._reported = self._reported, len(self.tokens)
        ids = self.tokens[start:]
        return Update(self.id, text, self.result, ids, self._logprobs_of(start, ids))

    def _logprobs_of(self, start: int, ids: list[int]) -> list[TokenLogprob | None] | None:
        if (alternatives := self.decoding.logprobs) is None:
            return None
        return [
            None
            if position < self.prompt_length + self.resumed
            else self.logprobs.get(position) or TokenLogprob(id, 0.0, ((id, 0.0),)[:alternatives])
            for position, id in enumerate(ids, start)
        ]

    def _extend(self, output: list[int]) -> tuple[str, FinishReason | None]:
        new = output[: self.end - len(self.tokens)]
        if not self.stop_ids.isdisjoint(new):
            stop = next(at for at, token in enumerate(new) if token in self.stop_ids)
            self.tokens += new[: stop + 1]
            return self._text.push(new[:stop]), FinishReason.STOP
        self.tokens += new
        text = self._text.push(new)
        if self._text.stopped:
            return text, FinishReason.STOP
        return text, FinishReason.LENGTH if len(self.tokens) == self.end else None

    def finish(self, reason: FinishReason, error: str | None = None) -> str:
        """Sets the result and returns the text that was still held back."""
        assert self.decoding.seed is not None
        self.enter(Phase.DONE)
        rest, output = self._text.finish(), self.tokens[self.prompt_length :]
        if self._text.stopped:
            output, reason = output[: self._text.kept], FinishReason.STOP
        cached, missed = self._prompt_sources()
        skipped = self.handle.skipped_write_tokens if self.handle else 0
        keys = max(self._page_keys, self.handle.keys if self.handle else [], key=len)
        self.result = Result(
            request_id=self.id,
            prompt_tokens=self.prompt_length,
            output_ids=output,
            text=self._text.text,
            finish_reason=reason,
            seed=self.decoding.seed,
            denoise_passes=len(self.denoise_steps_ms),
            saved_passes=self.saved_passes,
            encode_passes=self.encode_passes,
            preemptions=self.preemptions,
            cached_tokens=cached,
            missed_tokens=missed,
            page_keys=b"".join(key[:8] for key in keys),
            stage_ms=self._stage_ms,
            first_block_ms=self._first_block_ms,
            denoise_steps_ms=self.denoise_steps_ms[:],  # a pass in flight may still add one
            memory=self.memory,
            resumed_tokens=self.resumed,
            skipped_write_tokens=self._skipped_write_tokens + skipped,
            logprobs=self._logprobs_of(self.prompt_length, output),
            prompt_logprobs=self.prompt_logprobs,
            choice_probability=self.choice_probability,
            error=error,
        )
        return rest

    def _prompt_sources(self) -> tuple[dict[str, int], dict[str, int]]:
        """Counts the prompt's tokens by the tier that had them, or by why they were computed."""
        if (handle := self.first_handle) is None:
            return dict.fromkeys(TIERS, 0), {}
        # A handle counts its tokens in order, and those after the prompt are resumed output.
        cached, missed, left = dict(handle.cached_tokens), {}, self.prompt_length
        for tier, tokens in cached.items():
            cached[tier] = min(tokens, left)
            left -= cached[tier]
        for reason, tokens in handle.missed_tokens.items():
            if left:
                missed[reason] = min(tokens, left)
                left -= missed[reason]
        if left:  # its handle was opened without them
            missed["scored"] = left
        return cached, missed
