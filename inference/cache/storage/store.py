"""What a storage back end does, and which one a URL means."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from inference.cache.storage.folder import FolderStore
from inference.cache.storage.url import StorageUrl


class Store(Protocol):
    """Records by name, in one namespace. Several threads call it; any call may block or raise."""

    def contains(self, name: str) -> bool: ...

    def touch(self, names: Iterator[str]) -> bool:
        """Marks a chain, given last page first, as just used. False if part of it has gone."""

    def read(self, name: str, into: memoryview) -> int | None:
        """Fills `into` as far as it can, and returns the record's size. None if there is none."""

    def write(self, name: str, record: memoryview) -> None:
        """Readers see all of it or none."""

    def delete(self, name: str) -> None: ...

    def clear(self) -> None: ...

    def close(self) -> None: ...


def open_store(url: StorageUrl, namespace: str, record_bytes: int) -> Store:
    """Does not reach the store, which may be down. A client library is imported only if used."""
    if url.kind == "redis":
        from inference.cache.storage.redis import RedisStore

        return RedisStore(url.location, namespace)
    if url.kind == "mooncake":
        from inference.cache.storage.mooncake import MooncakeStore

        return MooncakeStore(url, namespace, record_bytes)
    return FolderStore(Path(url.location), namespace, url.max_bytes)
