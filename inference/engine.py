"""The engine, which takes requests and runs them pass by pass. One thread makes all the calls."""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch

from inference.cache.build import open_cache
from inference.cache.pool import as_bytes
from inference.checks import check_int, check_number
from inference.config import Decoding, EngineConfig
from inference.decoding.constraint import ConstraintError
from inference.decoding.constraints import Constraints
from inference.decoding.grammar import check_constraint
from inference.errors import InvalidInput
from inference.execution.accounting import Accounts
from inference.execution.delivery import Delivery
from inference.execution.loader import Model, load_model
from inference.execution.memory import MemoryProbe
from inference.execution.runner import Pass
from inference.execution.startup import PoolLimit, Setup, storage_namespace
from inference.models.location import Progress
from inference.results import EngineStats, FinishReason, Memory, Phase, PinState, Result, Update
from inference.scheduling.deadlines import Deadlines
from inference.scheduling.lanes import Candidates
from inference.scheduling.pins import Pins
from inference.scheduling.request import Request
from inference.scheduling.scheduler import Scheduler
from inference.scheduling.validation import Limits, prepare, token_ids
from inference.text.detokenizer import TextStream
from kernels.host import BLANK

Prompt = str | Sequence[int]
COPY_WAIT = 0.002  # seconds that a step with no pass to run waits for the cache or a grammar
ONE_TOKEN = Decoding(max_new_tokens=1, steps=1)
COUNTERS = ("passes", "denoise_passes", "saved_passes", "filled_tokens", "blocks", "encoded_tokens")

# Buffers outlive a call, and one that was made in inference mode could not be written outside it.
_with_ordinary_tensors = torch.inference_mode(False)


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        *,
        progress: Progress | None = None,
        model: Model | None = None,
        pool_limit: PoolLimit | None = None,
    ) -> None:
        """Loads the model, unless it is given, and warms up."""
        model = model or load_model(config, progress)
        self._group = model.group
        try:
            self._start(config, model, progress, pool_limit)
        except BaseException:
            if self._group:
                self._group.close()
            raise

    @_with_ordinary_tensors
    def _start(
        self,
        config: EngineConfig,
        model: Model,
        progress: Progress | None,
        pool_limit: PoolLimit | None,
    ) -> None:
        self._setup = setup = Setup(config, model, progress)
        pool = setup.make_pool(pool_limit(setup.fixed_bytes) if pool_limit else None, progress)
        self.config, self.checkpoint, self.device = config, model.checkpoint, model.decoder.device
        self._spec = spec = model.decoder.spec
        self._runner, self._lanes = setup.runner, setup.runner.lanes
        self.page_size, self.max_running_requests = setup.page_size, len(self._lanes.active)
        pool_tokens = len(pool) * self.page_size
        self.limits = Limits.of(spec, pool_tokens)
        self.cache = open_cache(
            config.cache,
            page_size=self.page_size,
            device_pool=as_bytes(pool),
            namespace=lambda: storage_namespace(config, model, pool),
            group=model.group,
        )
        if model.group:
            model.group.loading = False
        if trial := setup.warm_up:
            self.cache.race.record_encoding(trial.prompt_tokens, trial.prompt_seconds)
        self._pins = Pins(self.cache, lambda: self.limits, self._encode)
        self._scheduler = Scheduler(
            spec,
            self.cache,
            self._lanes,
            setup.max_pass_tokens,
            self._on_admit,
            self._pins.make_room,
        )
        self._accounts = Accounts(self.cache, self._scheduler.by_lane, spec)
        self._delivery = Delivery(
            self._lanes, self._scheduler.by_lane, self._runner.extras, self._accounts, self._finish
        )
        self._constraints = Constraints(self.checkpoint, self.max_running_requests)
        self._runner.extras.masks = self._constraints.masks
        weights, token_bytes = model.decoder.nbytes, setup.token_bytes
        self._probe = MemoryProbe(
            self.device, lambda: weights + self.cache.stats()["device"]["used_tokens"] * token_bytes
        )
        self._memory: Memory | None = None  # read at most once a step
        self._requests: dict[str, Request] = {}
        self._arrivals = itertools.count()
        self._deadlines = Deadlines()
        self._in_flight: Pass | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def busy(self) -> bool:
        unfinished = self._requests or self._scheduler.by_lane or self._pins.unsettled
        return bool(unfinished or self._delivery.updates)

    def submit(
        self,
        prompt: Prompt,
        decoding: Decoding | None = None,
        *,
        request_id: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        cache_salt: str | None = None,
        resume: Sequence[int] = (),
    ) -> Request:
        """Queues a request. A higher priority goes first and preempts; `timeout` is in seconds.

        `resume` is the `Update.ids` of an interrupted run of the same request. The answer begins
        with them, and the first update carries their text.

        A constraint is compiled on another thread, so a bad one ends the request with
        FinishReason.ERROR. `check_constraint` finds that out beforehand.
        """
        request = self._make_request(prompt, decoding, request_id, priority, cache_salt)
        check_number("timeout", timeout, -1e30)
        output = token_ids("resume", resume, self.limits.vocab_size)
        if timeout is not None:
            self._deadlines.add(request.id, timeout)
        self._enqueue(request, output)
        return request

    def cancel(self, request_id: str) -> bool:
        """Cancels a request, whose result comes with the next step.

        Returns False if there is no such unfinished request.
        """
        if (request := self._requests.get(request_id)) is not None:
            self._finish(request, FinishReason.CANCELLED)
        return request is not None

    def generate(
        self,
        prompts: Sequence[Prompt],
        decoding: Decoding | Sequence[Decoding] | None = None,
        *,
        cache_salt: str | None = None,
    ) -> list[Result]:
        """Runs the prompts together. If one is refused, none is run."""
        if isinstance(prompts, str):
            raise InvalidInput("prompts", "must be a list of prompts, not one text")
        each = decoding if isinstance(decoding, Sequence) else [decoding] * len(prompts)
        if len(each) != len(prompts):
            raise InvalidInput("decoding", f"{len(each)} settings for {len(prompts)} prompts")
        requests = [
            self._make_request(prompt, own, None, 0, cache_salt)
            for prompt, own in zip(prompts, each, strict=True)
        ]
        for request in requests:
            check_constraint(request.decoding, self.checkpoint.tokenizer)
        for request in requests:
            self._enqueue(request, [])
        ours = {request.id for request in requests}
        others: list[Update] = []
        try:
            for request in requests:
                while request.result is None or request.lane is not None:
                    others += [update for update in self.step() if update.request_id not in ours]
        finally:
            for request in requests:
                self.cancel(request.id)  # any are left only after an interruption
            others += self._delivery.take_updates()
            self._delivery.updates = [update for update in others if update.request_id not in ours]
        return [request.result for request in requests if request.result]

    def step(self) -> list[Update]:
        """Ends the pass in flight and launches the next. Returns the new text and results."""
        self._check_open()
        self._memory = None
        for request_id in self._deadlines.take_due():
            self._finish(self._requests[request_id], FinishReason.DEADLINE)
        if self._constraints.compiling:
            self._enqueue_compiled()
        if self._pins.unsettled:
            self._pins.settle()
        self.cache.poll()
        advanced = self._advance(self._scheduler.schedule())
        self.cache.extend_host(2 * self._setup.max_pass_tokens)
        if not advanced and self._requests:
            self.cache.poll(COPY_WAIT)
            self._constraints.wait(COPY_WAIT)
        return self._delivery.take_updates()

    def draft(self, request_id: str) -> list[int | None] | None:
        """Returns the output so far in a request's current block, with None for each mask."""
        request = self._requests.get(request_id)
        if request is None or request.lane is None or request.phase is not Phase.DENOISING:
            return None
        known = len(request.tokens)
        start = int(self._lanes.current[request.lane]) * self._spec.unit
        block = self._lanes.partial_block(request.lane).tokens[max(known - start, 0) :]
        return [None if token == BLANK else token for token in block[: request.end - known]]

    def stats(self) -> EngineStats:
        running = len(self._scheduler.running)
        return EngineStats(
            waiting=len(self._requests) - running,
            running=running,
            pass_seconds=self._accounts.pass_seconds,
            preemptions=self._scheduler.preemptions,
            cache=self.cache.stats(),
            **{name: self._accounts.counts[name] for name in COUNTERS},
        )

    def pin(self, name: str, prefix: Prompt, *, cache_salt: str | None = None) -> None:
        """Keeps the whole pages of a prefix on the device. The next steps encode it."""
        request = self._make_request(prefix, ONE_TOKEN, None, 0, cache_salt)
        self._pins.add(name, request.tokens, cache_salt)

    def unpin(self, name: str) -> bool:
        """Leaves a pin's pages to the eviction policy. Returns False if there is no such pin."""
        return self._pins.remove(name)

    def pins(self) -> dict[str, PinState]:
        return self._pins.states()

    def set_policies(
        self,
        *,
        eviction_policy: str | None = None,
        write_policy: str | None = None,
        prefetch_policy: str | None = None,
        prefetch_timeout_base: float | None = None,
        prefetch_timeout_per_ki_token: float | None = None,
        storage_policy: str | None = None,
    ) -> None:
        """Changes cache policies at once, and keeps what is cached."""
        self.cache.set_policies(
            eviction_policy=eviction_policy,
            write_policy=write_policy,
            prefetch_policy=prefetch_policy,
            prefetch_timeout_base=prefetch_timeout_base,
            prefetch_timeout_per_ki_token=prefetch_timeout_per_ki_token,
            storage_policy=storage_policy,
        )

    @_with_ordinary_tensors
    def resize_pool(self, tokens: int) -> bool:
        """Resizes the KV pool, as far as memory allows, without losing a request.

        Running requests are preempted, and get their pages back from a lower tier or encode them
        again. Returns False if one is too long for the new size: call again once it has finished.
        Longer requests are refused from the first call on.
        """
        self._check_open()
        tokens = max(tokens - tokens % self.page_size, self.page_size)
        self.limits = replace(self.limits, pool_tokens=min(tokens, self.limits.pool_tokens or 0))
        if any(request.end > self.limits.longest_in(tokens) for request in self._requests.values()):
            return False
        self._advance(None)
        self._scheduler.preempt_all()
        self._pins.leave_device()
        self.cache.release_device()
        self._setup.layers.make_pool(0)
        pool = self._setup.make_pool(tokens)
        self.cache.use_device(as_bytes(pool))
        self.limits = replace(self.limits, pool_tokens=len(pool) * self.page_size)
        return True

    def flush(self, tier: str) -> bool:
        """Drops the unused pages of "device", "host" or "storage". False if the store failed."""
        return self.cache.flush(tier)

    def close(self) -> None:
        """Cancels unfinished requests, completes the writes to storage and frees the memory."""
        if self._closed:
            return
        self._closed = True
        try:
            for request_id in list(self._requests):
                self.cancel(request_id)
            self._runner.layers.synchronize()
            self._scheduler.release_stopped(in_flight=())
        finally:
            self._in_flight, self._delivery.updates = None, []
            self._constraints.close()
            self.cache.close()
            if self._group:
                self._group.close()
            # Frees the weights and the pool now, even if the caller keeps the engine.
            del self._runner, self._setup
            if self.device.type == "cuda":
                torch.cuda.empty_cache()

    @_with_ordinary_tensors
    def _advance(self, candidates: Candidates | None) -> bool:
        """Ends the pass in flight, and launches one from `candidates`. False if it did neither."""
        with self._runner.layers.on_stream():
            self._runner.send_pages()
            ended, self._in_flight = self._in_flight, None
            if ended:
                blocks = ended.wait()
            if self._group:
                self._group.check()  # a pass that lost a rank may have ended, but with garbage
            if ended:
                done = self._runner.apply(ended, blocks)
            if pass_input := candidates and self._lanes.next_input(candidates):
                self._in_flight = self._runner.launch(pass_input)
        if ended:
            self._accounts.record(ended, blocks)
            self._delivery.deliver(ended, blocks, done)
        self._scheduler.release_stopped(
            in_flight=self._in_flight.spans.lanes if self._in_flight else ()
        )
        return bool(ended or pass_input)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed")

    def _make_request(
        self,
        prompt: Prompt,
        decoding: Decoding | None,
        request_id: str | None,
        priority: int,
        cache_salt: str | None,
    ) -> Request:
        self._check_open()
        if request_id in self._requests:
            raise InvalidInput("request_id", f"{request_id!r} is already in the engine")
        check_int("priority", priority, -(2**31))
        if not isinstance(cache_salt, str | None):
            raise InvalidInput("cache_salt", "must be text")
        ids, decoding = prepare(self.checkpoint, prompt, decoding, self.limits)
        self._constraints.check_available(decoding)
        return Request(
            uuid.uuid4().hex if request_id is None else request_id,
            ids,
            decoding,
            model_stop_ids=self._spec.stop_ids,
            text=TextStream(
                self.checkpoint.tokenizer,
                decoding.stop or (),
                special=decoding.skip_special_tokens is False,
            ),
            priority=priority,
            arrival=next(self._arrivals),
            cache_salt=cache_salt,
        )

    def _enqueue(self, request: Request, resumed: list[int]) -> None:
        self._requests[request.id] = request
        if request.decoding.constraint:
            self._constraints.add(request, resumed)
            return
        self._scheduler.add(request)
        if resumed:
            self._delivery.report(request, *request.begin(resumed, []))

    def _encode(self, prompt: list[int], cache_salt: str | None) -> Request:
        """Queues a pin's request, which no present one outranks and so none can starve."""
        priority = max((request.priority for request in self._requests.values()), default=0)
        request = self._make_request(prompt, ONE_TOKEN, None, priority, cache_salt)
        self._enqueue(request, [])
        return request

    def _enqueue_compiled(self) -> None:
        for request, resumed, forced in self._constraints.take_compiled():
            self._scheduler.add(request)
            if isinstance(forced, ConstraintError):
                self._finish(request, FinishReason.ERROR, error=str(forced))
            else:
                self._delivery.report(request, *request.begin(resumed, forced))

    def _on_admit(self, request: Request) -> None:
        self._runner.extras.configure(request, self._constraints.of(request))
        self._accounts.admit(request)
        request.memory.setdefault("before_forward", self._read_memory())

    def _read_memory(self) -> Memory:
        self._memory = self._memory or self._probe.read()
        return self._memory

    def _finish(
        self, request: Request, reason: FinishReason, text: str = "", error: str | None = None
    ) -> None:
        if request.memory:
            request.memory["after_forward"] = self._read_memory()
        scheduled = request not in self._constraints.compiling
        if name := request.decoding.constraint:
            self._constraints.finish(request)
        text += request.finish(reason, error and f"{name}: {error}")
        if scheduled:
            self._scheduler.remove(request)
        del self._requests[request.id]
        self._deadlines.discard(request.id)
        if not self._pins.on_finish(request):
            self._delivery.updates.append(request.update(text))
