"""Decides which requests run: admits them, gives them pages and preempts them. No torch.

It works while a pass is in flight, so a request leaves in two steps. It is stopped at once, which
switches its lane off. Its lane and pages are released when no pass uses them any more.
"""

from bisect import insort
from collections.abc import Callable, Container
from operator import attrgetter

import numpy as np

from inference.cache.handle import Acquired, CacheHandle
from inference.cache.prefix_cache import PrefixCache
from inference.models.spec import ModelSpec
from inference.results import Phase
from inference.scheduling.lanes import Candidates, Lanes
from inference.scheduling.request import Request
from kernels.host import Ints

RANK = attrgetter("rank")
PREFETCHED = 8  # this many requests at the head of the queue have their pages read ahead
# Passes are kept short while a request waits for its first block among others of lower priority.
# These shares of the prompt budget are left to their running blocks, and to their prompts.
SHORT_PASS_LANES, SHORT_PASS_PROMPTS = 3 / 8, 1 / 8


class Scheduler:
    def __init__(
        self,
        spec: ModelSpec,
        cache: PrefixCache,
        lanes: Lanes,
        max_pass_tokens: int,
        on_admit: Callable[[Request], None],
        on_full: Callable[[Request], None],
    ) -> None:
        """`on_full` hears of a request that lacks pages when no running request will free any."""
        self._on_full = on_full
        self._spec, self._cache, self._lanes, self._on_admit = spec, cache, lanes, on_admit
        self._budget = max(1, max_pass_tokens // spec.unit)
        self.waiting: list[Request] = []  # by rank, as is `running`
        self.running: list[Request] = []
        self.by_lane: dict[int, Request] = {}  # running, or stopped but not yet released
        self._stopped: list[Request] = []
        self._order: Ints | None = None  # the lanes of `running`, until that changes
        self.preemptions = 0

    def add(self, request: Request) -> None:
        insort(self.waiting, request, key=RANK)

    def remove(self, request: Request) -> None:
        if request.lane is None:
            self.waiting.remove(request)
            self._release_handle(request)
        elif request not in self._stopped:
            self._stop(request)

    def schedule(self) -> Candidates:
        """Gives pages to the running requests first, and what is left to the waiting."""
        starved = self._grow()
        if self.waiting:
            self._admit_waiting(starved)
            self._grow()
            for request in self.waiting[:PREFETCHED]:
                self._handle_of(request)
        if self._order is None:
            self._order = np.array([request.lane for request in self.running], np.int32)
        if (priority := self._urgent_priority()) is None:
            return self._lanes.candidates(self._order, self._budget)
        urgent = sum(request.priority >= priority for request in self.running)
        lanes = max(urgent + 1, int(self._budget * SHORT_PASS_LANES) // self._lanes.span)
        prompts = max(self._lanes.backlog(priority), int(self._budget * SHORT_PASS_PROMPTS), 1)
        return self._lanes.candidates(self._order[:lanes], min(prompts, self._budget))

    def release_stopped(self, in_flight: Container[int]) -> None:
        """Releases finished and preempted requests that no pass in flight uses.

        The preempted ones go back to the queue.
        """
        for request in [r for r in self._stopped if r.lane not in in_flight]:
            assert request.lane is not None
            if request.result is None:
                request.partial_block = self._lanes.partial_block(request.lane)
                request.preemptions += 1
                self.preemptions += 1
                request.enter(Phase.WAITING)
                self.add(request)
            self._stopped.remove(request)
            self._lanes.free.append(request.lane)
            del self.by_lane[request.lane]
            request.lane = None
            self._release_handle(request)

    def preempt_all(self) -> None:
        """Preempts every request and releases its pages. No pass may be in flight."""
        for request in self.running[:]:
            self._stop(request)
        self.release_stopped(in_flight=())
        for request in self.waiting:
            self._release_handle(request)
            request.enter(Phase.WAITING)

    def _urgent_priority(self) -> int | None:
        """Returns the lowest priority that outranks another and awaits a first block."""
        found = None
        for request in self.running:
            if request.priority == self.running[-1].priority:
                break
            if request.awaits_first_block:
                found = request.priority
        return found

    def _grow(self) -> Request | None:
        """Gives running requests their next pages. Returns the first in rank that got none."""
        lanes, starved = self._lanes, None
        wanted = lanes.wanted()
        short = np.flatnonzero(lanes.active & (lanes.paged < wanted)).tolist()
        for request in sorted(map(self.by_lane.__getitem__, short), key=RANK):
            lane, handle = request.lane, request.handle
            assert lane is not None and handle is not None
            if not lanes.active[lane]:
                continue
            needed = min(int(lanes.current[lane]) + lanes.span, int(lanes.last[lane]))
            stuck = lanes.paged[lane] < needed
            blocks = needed if stuck else int(wanted[lane])
            state = self._cache.grow(handle, -(-blocks // lanes.page_blocks))
            if state is Acquired.READY:
                lanes.set_pages(lane, handle.slots)
            elif state is Acquired.NO_ROOM:
                starved = starved or request
                if stuck:
                    self._make_room(request)
        return starved

    def _make_room(self, request: Request) -> None:
        """Preempts the request of lowest rank. If that is `request`, it waits for the others."""
        if self._stopped:
            return
        if self.running[-1] is not request:
            self._stop(self.running[-1])
        elif len(self.running) == 1:
            self._drop_loads(behind=request)

    def _drop_loads(self, behind: Request) -> None:
        """Releases the pages of loading requests that rank below `behind`, and those of pins.

        This is the only way to make room when no running request will free any.
        """
        self._on_full(behind)
        for request in self.waiting:
            if request.phase is Phase.LOADING and request.rank > behind.rank:
                self._release_handle(request)
                request.enter(Phase.WAITING)

    def _admit_waiting(self, starved: Request | None) -> None:
        lanes = self._lanes
        free_lanes, promised = len(lanes.free), len(self._stopped)
        blocked = False
        for request in self.waiting[: len(lanes.active)]:
            if not free_lanes:
                if promised:
                    promised -= 1
                elif not self._preempt_for(request):
                    return
                continue
            # Behind a blocked request, only loading requests go on, since they already hold pages.
            if request.phase is Phase.WAITING:
                blocked = (
                    blocked
                    or (starved is not None and starved.rank < request.rank)
                    or lanes.backlog(request.priority) >= self._budget
                )
                if blocked:
                    continue
            state = self._acquire(request)
            if state is Acquired.NO_ROOM:
                if not blocked and not self._stopped:
                    self._preempt_for(request)
                    if not self.by_lane:
                        self._drop_loads(behind=request)
                blocked = True
            else:
                free_lanes -= 1

    def _handle_of(self, request: Request) -> CacheHandle:
        if request.handle is None:
            known, spec = request.known_tokens(), self._spec
            # The last known token is computed again if it predicts the next.
            reusable = (len(known) - (spec.shifted or spec.seeded)) // spec.unit * spec.unit
            request.handle = self._cache.open_handle(
                known,
                reusable=reusable,
                salt=request.cache_salt,
                priority=request.priority,
            )
        return request.handle

    def _acquire(self, request: Request) -> Acquired:
        state = self._cache.acquire(self._handle_of(request))
        if state is Acquired.READY:
            self._admit(request)
        else:
            request.enter(Phase.LOADING if state is Acquired.LOADING else Phase.WAITING)
        return state

    def _admit(self, request: Request) -> None:
        handle, size = request.handle, self._spec.unit
        assert handle is not None
        self.waiting.remove(request)
        insort(self.running, request, key=RANK)
        self._order = None
        request.lane = self._lanes.assign(request, handle.matched)
        self._lanes.set_pages(request.lane, handle.slots)
        self.by_lane[request.lane] = request
        request.first_handle = request.first_handle or handle
        encoded = handle.matched // size == len(request.tokens) // size
        request.enter(Phase.DENOISING if encoded and not request.scoring else Phase.ENCODING)
        self._on_admit(request)

    def _preempt_for(self, request: Request) -> bool:
        """Stops the running request of lowest rank if it has a lower priority than this one."""
        outranks = bool(self.running) and self.running[-1].priority < request.priority
        if outranks:
            self._stop(self.running[-1])
        return outranks

    def _stop(self, request: Request) -> None:
        self.running.remove(request)
        self._lanes.active[request.lane] = False
        self._stopped.append(request)
        self._order = None

    def _release_handle(self, request: Request) -> None:
        if (handle := request.take_handle()) is not None:
            self._cache.release(handle)
