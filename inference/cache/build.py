"""Puts a cache together from its settings."""

from collections.abc import Callable

from torch import Tensor

from inference.cache.config import CacheConfig
from inference.cache.pool import Pools
from inference.cache.prefix import PrefixCache
from inference.cache.ram import check_fits


def open_cache(
    config: CacheConfig, *, page_size: int, device_pool: Tensor, namespace: Callable[[], str]
) -> PrefixCache:
    """`device_pool` is uint8 [slots, page_bytes]; `namespace()` is all that decides those bytes."""
    device_slots, page_bytes = device_pool.shape
    host_slots = config.host_tokens // page_size
    if host_slots:
        check_fits(config.host_tokens, page_bytes / page_size)
    return PrefixCache(
        config,
        page_size=page_size,
        device_slots=device_slots,
        host_slots=host_slots,
        copier=Pools(device_pool, host_slots),
    )
