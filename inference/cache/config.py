"""The sizes and policies of the KV cache. No torch."""

from dataclasses import dataclass

from inference.checks import check_int, check_number, choose

EVICTION_POLICIES = ("lru", "lfu", "fifo", "mru", "filo", "priority", "slru")
WRITE_POLICIES = ("write_through", "write_through_selective", "write_back")
PREFETCH_POLICIES = ("timeout", "best_effort", "wait_complete")
TIERS = ("device", "host", "storage")


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    page_size: int | None = None  # a multiple of the block size; by default the first from 32 up
    device_tokens: int | None = None  # by default, what free memory allows
    host_tokens: int = 0
    storage_url: str | None = None
    eviction_policy: str = "lru"
    write_policy: str = "write_through"
    prefetch_policy: str = "timeout"
    prefetch_timeout_base: float = 1.0
    prefetch_timeout_per_ki_token: float = 0.25
    events_endpoint: str | None = None

    def __post_init__(self) -> None:
        check_int("page_size", self.page_size, 1, 4096)
        check_int("device_tokens", self.device_tokens, 1)
        check_int("host_tokens", self.host_tokens, 0)
        check_number("prefetch_timeout_base", self.prefetch_timeout_base, 0)
        check_number("prefetch_timeout_per_ki_token", self.prefetch_timeout_per_ki_token, 0)
        for name, choices in (
            ("eviction_policy", EVICTION_POLICIES),
            ("write_policy", WRITE_POLICIES),
            ("prefetch_policy", PREFETCH_POLICIES),
        ):
            object.__setattr__(self, name, choose(name, getattr(self, name), choices))
