"""Validates requests, for both the web process and the engine. No torch."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from inference.config import Decoding
from inference.errors import InvalidInput, PromptTooLong, limit_reached
from inference.models.algorithms import complete_settings
from inference.models.checkpoint import Checkpoint
from inference.models.spec import ModelSpec


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    context_length: int
    block_size: int
    pool_tokens: int | None = None  # unknown until an engine has sized its pool
    aligned: bool = True  # blocks start at multiples of their size

    @classmethod
    def of(cls, spec: ModelSpec, pool_tokens: int | None = None) -> Self:
        sizes = spec.vocab_size, spec.context_length, spec.block_size
        return cls(*sizes, pool_tokens, aligned=not spec.token_causal)

    def longest_in(self, tokens: int) -> int:
        """Returns the longest request that has room in a pool. Its last block is denoised whole."""
        return max(tokens - (tokens % self.block_size if self.aligned else self.block_size - 1), 0)


def prepare(
    checkpoint: Checkpoint,
    prompt: str | Sequence[int],
    decoding: Decoding | None,
    limits: Limits | None = None,
) -> tuple[list[int], Decoding]:
    """Returns the prompt's ids and its complete settings, with a seed. Raises InvalidInput."""
    spec = checkpoint.spec
    limits = limits or Limits.of(spec)
    if not isinstance(decoding, Decoding | None):
        raise InvalidInput("decoding", f"must be a Decoding, not {type(decoding).__name__}")
    asked = decoding or Decoding()
    complete = complete_settings(spec, asked)
    if name := complete.constraint:
        if checkpoint.tokenizer is None or not spec.stop_ids:
            raise InvalidInput(name, "needs a model with a tokenizer and a stop id")
        # Only the constraint may end the answer, or it could be cut where it is not valid.
        complete = Decoding(stop=(), stop_ids=(), ignore_eos=False).over(complete)
    drafts = complete.algorithm == "self_speculation"
    if drafts and complete.draft_adapter and checkpoint.draft_adapter is None:
        raise InvalidInput("draft_adapter", "this checkpoint comes with no adapter for drafts")
    if complete.stop and checkpoint.tokenizer is None:
        raise InvalidInput("stop", "this model has no tokenizer; use stop_ids")
    _check_ids("stop_ids", complete.stop_ids or (), limits.vocab_size)
    _check_ids("logit_bias", list(complete.logit_bias or ()), limits.vocab_size)
    if (asked.min_tokens or 0) > (asked.max_new_tokens or math.inf):
        raise InvalidInput("min_tokens", "must not exceed max_new_tokens")
    ids = _prompt_ids(checkpoint, prompt, limits.context_length)
    room = _room(len(ids), asked.max_new_tokens, limits)
    _check_ids("prompt", ids, limits.vocab_size)
    # A random seed has 53 bits, so that it survives JSON readers that only have doubles.
    seed = secrets.randbits(53) if complete.seed is None else complete.seed
    new_tokens = min(complete.max_new_tokens or room, room)
    return ids, Decoding(max_new_tokens=new_tokens, seed=seed).over(complete)


def token_ids(field: str, given: Sequence[int], vocab_size: int) -> list[int]:
    """Returns `given` as a list, or raises InvalidInput unless all are ids of the vocabulary."""
    ids = _whole_numbers(field, given)
    _check_ids(field, ids, vocab_size)
    return ids


def _whole_numbers(field: str, given: Sequence[Any]) -> list[int]:
    for kind in (kinds := set(map(type, given))):
        if kind is bool or not issubclass(kind, Integral):
            raise InvalidInput(field, f"token ids are whole numbers, not {kind.__name__}")
    return list(given if kinds == {int} else map(int, given))


def _prompt_ids(checkpoint: Checkpoint, prompt: str | Sequence[int], context: int) -> list[int]:
    if isinstance(prompt, str):
        if checkpoint.tokenizer is None:
            raise InvalidInput("prompt", "this model has no tokenizer; send token ids")
        checkpoint.tokenizer.check_length(prompt, context)
        ids = checkpoint.tokenizer.encode(prompt)
    elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes | bytearray):
        ids = _whole_numbers("prompt", prompt)
    else:
        raise InvalidInput("prompt", "must be text or a list of token ids")
    if not ids:
        raise InvalidInput("prompt", "must not be empty")
    return ids


def _check_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            reason = f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}"
            raise InvalidInput(field, reason)


def _room(prompt_tokens: int, asked: int | None, limits: Limits) -> int:
    """Returns how many new tokens fit. Raises PromptTooLong if that is fewer than `asked`."""
    bounds = [(limits.context_length, "the model's context")]
    if limits.pool_tokens is not None:
        bounds.append((limits.longest_in(limits.pool_tokens), "the KV pool"))
    size, name = min(bounds)
    room, new = size - prompt_tokens, asked or 1
    if new > room:
        raise PromptTooLong(
            "prompt" if room < 1 else "max_new_tokens",
            f"{prompt_tokens} prompt tokens and {new} new make {prompt_tokens + new}, "
            f"but {name} holds {size}, so {limit_reached(size)}",
        )
    return room
