"""A page's name in every tier: SHA-256 of its parent's key and its tokens."""

import struct
from collections.abc import Sequence
from hashlib import sha256


def root_key(salt: str | None) -> bytes:
    """What the first page chains from. Without a salt, nothing."""
    if not salt:
        return b""
    # No token id is as large as these bytes spell, so a root is never the key of a page.
    return sha256(b"\xff\xff\xff\xffsalt" + salt.encode("utf-8", "surrogatepass")).digest()


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)


def unpack_tokens(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 4}I", packed)


def page_key(parent: bytes, packed_tokens: bytes) -> bytes:
    return sha256(parent + packed_tokens).digest()


def event_id(key: bytes) -> int:
    return int.from_bytes(key[:8], "big", signed=True)
