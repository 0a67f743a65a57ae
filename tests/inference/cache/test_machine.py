"""Any order of requests, cancellations, policy changes and slow or failed copies."""

from dataclasses import dataclass

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inference.cache.config import EVICTION_POLICIES, PREFETCH_POLICIES, TIERS, WRITE_POLICIES
from inference.cache.handle import Acquired, CacheHandle
from tests.inference.cache.simulated import PAGE, World, pages

DEVICE = 6
POLICIES = st.fixed_dictionaries(
    {
        "eviction_policy": st.sampled_from(EVICTION_POLICIES),
        "write_policy": st.sampled_from(WRITE_POLICIES),
        "prefetch_policy": st.sampled_from(PREFETCH_POLICIES),
    }
)
# Few names, so that prompts often share a prefix.
PROMPTS = st.lists(st.integers(0, 2), min_size=1, max_size=4)
ANY = st.integers(0, 11)


@dataclass
class Request:
    tokens: list
    handle: CacheHandle
    ready: bool = False
    encoded: int = 0  # pages


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        host=st.sampled_from([0, 2, 5, 12]),
        storage=st.booleans(),
        policies=POLICIES,
        history=st.lists(PROMPTS, min_size=3, max_size=6),
    )
    def start(self, host, storage, policies, history):
        self.world = World(DEVICE, host, storage=storage, **policies)
        self.cache, self.requests = self.world.cache, []
        for names in history:
            self.world.serve(pages(*names))

    @rule(names=PROMPTS, tail=st.booleans(), held_back=st.booleans(), priority=st.integers(0, 1))
    def submit(self, names, tail, held_back, priority):
        tokens = pages(*names) + [1] * tail
        handle = self.cache.open_handle(tokens, reusable=len(tokens) - held_back, priority=priority)
        self.requests.append(Request(tokens, handle))

    @rule(names=PROMPTS)
    def serve_without_waiting_for_copies(self, names):
        self.submit(names, False, False, 0)
        request = self.requests[-1]
        self._acquire(request)
        if request.ready:
            self._encode(request, len(names))
            self.end(-1)

    @rule()
    def step(self):
        self.cache.poll()
        for request in self.requests:
            self._acquire(request)

    @precondition(lambda self: any(request.ready for request in self.requests))
    @rule(which=ANY, name=st.integers(0, 1))
    def advance(self, which, name):
        running = [request for request in self.requests if request.ready]
        request = running[which % len(running)]
        if request.encoded == len(request.tokens) // PAGE:
            before = list(request.handle.slots)
            state = self.cache.grow(request.handle, request.encoded + 1)
            assert request.handle.slots[: len(before)] == before
            if state is not Acquired.READY:
                assert request.handle.slots == before
                others = [other for other in self.requests if other is not request]
                assert state is Acquired.LOADING or others or len(before) == DEVICE
                return
            request.tokens += [name] * (PAGE - len(request.tokens) % PAGE)
        self._encode(request, request.encoded + 1)

    @precondition(lambda self: self.requests)
    @rule(which=ANY)
    def end(self, which):
        self.cache.release(self.requests.pop(which % len(self.requests)).handle)

    @precondition(lambda self: self.world.pending())
    @rule(which=ANY, steps=st.integers(1, 5), fail=st.sampled_from([False, False, True]))
    def copy(self, which, steps, fail):
        operation = self.world.operations[which % len(self.world.operations)]
        for _ in range(steps - fail):
            if not operation.over:
                operation.advance()
        if fail and not operation.over:
            operation.fail()
        self.cache.poll()

    @rule(names=PROMPTS)
    def fail_a_copy_that_others_wait_for(self, names):
        self.serve_without_waiting_for_copies(names)
        for operation in self.world.pending()[:1]:
            operation.fail()
        self.world.settle()

    @rule(seconds=st.sampled_from([0.5, 20]))
    def wait(self, seconds):
        self.world.now += seconds

    @rule(policies=POLICIES)
    def change_policies(self, policies):
        held = set(self.cache.device.entries), set(self.cache.host.entries)
        self.cache.set_policies(**policies)
        assert held == (set(self.cache.device.entries), set(self.cache.host.entries))

    @rule(tier=st.sampled_from(TIERS))
    def flush(self, tier):
        self.world.settle()
        self.world.instant = True
        assert self.cache.flush(tier)
        self.world.instant = False

    @precondition(lambda self: self.world.store)
    @rule(which=ANY)
    def lose_a_stored_page(self, which):
        self.world.store.remove(sorted(self.world.store)[which % len(self.world.store)])

    @invariant()
    def every_slot_has_one_owner_and_the_right_bytes(self):
        self.cache.check()
        pools = self.world.pools
        for tier in (self.cache.device, self.cache.host):
            ready = {key: entry.slot for key, entry in tier.entries.items() if entry.ready}
            assert all(pools[tier.name][slot] == key for key, slot in ready.items())
            assert self.world.announced[tier.name] == ready.keys()
        for request in self.requests:
            if request.ready:
                held = [pools["device"][slot] for slot in request.handle.slots]
                scratch = [id(request)] * (len(held) - request.encoded)
                assert held == request.handle.keys[: request.encoded] + scratch

    def teardown(self):
        if not hasattr(self, "world"):
            return
        for _ in range(10 * len(self.requests)):
            self.world.settle()
            self.step()
            for index in reversed(range(len(self.requests))):
                if self.requests[index].ready:
                    self.end(index)
        assert not self.requests, "a request never got its turn"
        self.world.settle()
        self.cache.check()
        stats = self.cache.stats()
        assert stats["storage"]["backlog_tokens"] == 0
        for tier in ("device", "host"):
            assert stats[tier]["pinned_tokens"] == 0
            assert stats[tier]["used_tokens"] == stats[tier]["cached_tokens"]

    def _acquire(self, request):
        handle = request.handle
        if not request.ready and self.cache.acquire(handle) is Acquired.READY:
            request.ready, request.encoded = True, handle.matched // PAGE
            assert len(handle.slots) == -(-len(request.tokens) // PAGE)
            assert sum(handle.cached_tokens.values()) == handle.matched
            assert handle.matched + sum(handle.missed_tokens.values()) == len(request.tokens)
            assert all(tokens > 0 for tokens in handle.missed_tokens.values())
            self._scribble(request)

    def _scribble(self, request):
        """As a pass may, in any slot that it has been given."""
        for slot in request.handle.slots[request.encoded :]:
            self.world.pools["device"][slot] = id(request)

    def _encode(self, request, count):
        handle = request.handle
        handle.extend(request.tokens, count)
        for index in range(request.encoded, count):
            self.world.pools["device"][handle.slots[index]] = handle.keys[index]
        request.encoded = count
        self.cache.publish(handle, request.tokens, count * PAGE)


TestNoSlotIsLostOrSharedAndNoPinRemains = CacheMachine.TestCase
TestNoSlotIsLostOrSharedAndNoPinRemains.settings = settings(
    max_examples=250,
    stateful_step_count=50,
    suppress_health_check=list(HealthCheck),
)
