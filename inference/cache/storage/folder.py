"""Pages as files, in a folder that many workers and models may share.

    NAMESPACE/abc/KEY.PARENT   a page; abc is the start of its key
    incoming/                  pages being written, renamed into place when whole
    usage                      the bytes in both, never too few; its lock guards them

Nothing is synced to disk: a page torn by a power cut fails its checksum.
"""

import fcntl
import heapq
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from inference.cache.storage.record import LINK_DIGITS

SWEEP_TO = 0.9  # of the cap, so that one listing pays for many writes
SPARE_BYTES = 2**30  # of the disk, or 2% of a small one, stay free whatever the cap
ABANDONED_SECONDS = 3600

# Only files with these names are ever counted or removed.
NAMESPACE = re.compile(r"[0-9a-f]{32}")
FAN = re.compile(r"[0-9a-f]{3}")
PAGE = re.compile(r"[0-9a-f]{64}\.(root|[0-9a-f]{16})")
INCOMING = re.compile(rf"{NAMESPACE.pattern}-{PAGE.pattern}-[0-9a-f]{{16}}")


class File(NamedTuple):
    used_ns: int
    size: int
    path: str
    link: str  # how its children name it, with the namespace
    parent: str


class FolderStore:
    def __init__(self, root: Path, namespace: str, max_bytes: int) -> None:
        self._root = root
        self._namespace = namespace
        self._max_bytes = max_bytes
        self._counted = False  # files may have been put here by hand since `usage` was written

    def contains(self, name: str) -> bool:
        return self._path(name).exists()

    def touch(self, names: Iterator[str]) -> bool:
        # A page outlives those that follow it, so the last one stands for the chain.
        path = self._path(next(names))
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        except OSError:
            return path.exists()  # a folder that we may only read still gives hits
        return True

    def read(self, name: str, into: memoryview) -> int | None:
        try:
            descriptor = os.open(self._path(name), os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            size = 0
            while size < len(into) and (more := os.readv(descriptor, [into[size:], bytearray(1)])):
                size += more
            return size
        finally:
            os.close(descriptor)

    def write(self, name: str, record: memoryview) -> None:
        path = self._path(name)
        incoming = self._root / "incoming" / f"{self._namespace}-{name}-{secrets.token_hex(8)}"
        try:
            with self._usage() as usage:
                # From here on the file counts at its full size, and keeps its parent in place.
                incoming.parent.mkdir(exist_ok=True)
                incoming.write_bytes(b"")
                self._make_room(usage, len(record))
                os.truncate(incoming, len(record))
            with incoming.open("r+b") as file:
                file.write(record)
            path.parent.mkdir(parents=True, exist_ok=True)
            incoming.replace(path)
        except OSError:
            with suppress(OSError):
                incoming.unlink()
            raise

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def clear(self) -> None:
        with self._usage() as usage:
            os.ftruncate(usage, 0)  # the next write counts again
            for file in self._pages(self._namespace):
                Path(file.path).unlink(missing_ok=True)

    def close(self) -> None:
        """Nothing is held open between calls."""

    def _path(self, name: str) -> Path:
        return self._root / f"{self._namespace}/{name[:3]}/{name}"

    @contextmanager
    def _usage(self) -> Iterator[int]:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives prompts away
        descriptor = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _make_room(self, usage: int, size: int) -> None:
        disk = os.statvfs(self._root)
        spare = min(SPARE_BYTES, disk.f_blocks * disk.f_frsize // 50)
        # Some network file systems report no size at all.
        free = disk.f_bavail * disk.f_frsize - spare if disk.f_blocks else self._max_bytes
        text = os.pread(usage, 20, 0)
        if self._counted and text.isdigit() and size <= min(self._max_bytes - int(text), free):
            used = int(text)
        else:
            used, cap = self._sweep(size, free)
            self._counted = True
            if used + size > cap:
                os.pwrite(usage, b"%020d" % used, 0)
                raise OSError(f"{self._root} is full: {used} bytes used of {max(cap, 0)} allowed")
        os.pwrite(usage, b"%020d" % (used + size), 0)

    def _sweep(self, size: int, free: int) -> tuple[int, int]:
        """Counts the files and, if `size` more is too much, removes the least recently used tails.

        Returns the bytes left and the bytes allowed.
        """
        incoming = self._incoming()  # first, since they may be renamed meanwhile
        pages = {
            file.link: file
            for folder in _entries(self._root, NAMESPACE)
            for file in self._pages(folder.name)
        }
        files = [*incoming, *pages.values()]
        used = sum(file.size for file in files)
        cap = min(self._max_bytes, used + free)
        if used + size <= cap or size > self._max_bytes:
            return used, cap
        children = Counter(file.parent for file in files)
        tails = [file for file in pages.values() if not children[file.link]]
        heapq.heapify(tails)
        while tails and used > min(cap * SWEEP_TO, cap - size):
            file = heapq.heappop(tails)
            Path(file.path).unlink(missing_ok=True)
            used -= file.size
            children[file.parent] -= 1
            if not children[file.parent] and file.parent in pages:
                heapq.heappush(tails, pages[file.parent])
        return used, cap

    def _incoming(self) -> list[File]:
        files = []
        for entry in _entries(self._root / "incoming", INCOMING):
            namespace, name, _ = entry.name.split("-")
            for file in _describe(entry, namespace, name):
                if time.time() - file.used_ns / 1e9 > ABANDONED_SECONDS:
                    Path(file.path).unlink(missing_ok=True)
                else:
                    files.append(file)
        return files

    def _pages(self, namespace: str) -> Iterator[File]:
        for fan in _entries(self._root / namespace, FAN):
            for entry in _entries(fan.path, PAGE):
                yield from _describe(entry, namespace, entry.name)


def _entries(folder: Path | str, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if pattern.fullmatch(entry.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _describe(entry: os.DirEntry[str], namespace: str, name: str) -> Iterator[File]:
    """Nothing, if the file has just gone."""
    with suppress(FileNotFoundError):
        status = entry.stat()
        key, parent = name.split(".")
        link = namespace + key[:LINK_DIGITS]
        yield File(status.st_mtime_ns, status.st_size, entry.path, link, namespace + parent)
