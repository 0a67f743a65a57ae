"""Picks a candidate token for each row of logits, greedily or by sampling, in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernels.logits import LAST_RESORT

LOW_32 = 0xFFFFFFFF


class Sampling(NamedTuple):
    """The sampling settings, with one value for each row."""

    # 0 is greedy, and then the rest is ignored. So is -t, with confidence and entropy as at t.
    temperature: Tensor
    top_k: Tensor  # 0 keeps every token
    top_p: Tensor
    key: Tensor  # [rows, 2] int32: all that the row's draw depends on


class Picks(NamedTuple):
    """Each row's candidate, from the distribution after temperature and filters."""

    token: Tensor  # int32
    confidence: Tensor
    entropy: Tensor  # nats


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Returns a copy in float32, softly capped if there is a `cap`."""
    scores = logits.to(torch.float32, copy=True)
    return scores.div_(cap).tanh_().mul_(cap) if cap else scores


def pick(logits: Tensor, sampling: Sampling, banned: int, cap: float | None = None) -> Picks:
    """Picks a token for each row, never `banned`, which need not have a column.

    Among equal logits the lowest id wins, and the filters keep all of them.
    """
    scores = capped(logits, cap)
    scores[:, banned : banned + 1] = -torch.inf
    token = scores.argmax(-1)
    if len(rows := (sampling.temperature < 0).nonzero()[:, 0]):
        scores[rows] /= -sampling.temperature[rows, None]
    if len(rows := (sampling.temperature > 0).nonzero()[:, 0]):
        temperature, top_k, top_p, key = (values[rows] for values in sampling)
        scores[rows] = _filter(scores[rows] / temperature[:, None], top_k, top_p)
        token[rows] = (scores[rows] + _gumbel(key, scores.shape[1])).argmax(-1)
    probabilities = scores.softmax(-1)
    confidence = probabilities.gather(1, token[:, None])[:, 0]
    entropy = -(probabilities * scores.log_softmax(-1).clamp_(min=-1e30)).sum(-1)
    return Picks(token.int(), confidence, entropy)


def rank(logits: Tensor, picks: Picks, banned: int, out: Tensor) -> None:
    """Writes int32 [rows, 4]: each pick, the likeliest other token, and both confidences' bits.

    The second confidence is among the other tokens. `logits` is spoilt.
    """
    logits.scatter_(1, picks.token.long()[:, None], LAST_RESORT)
    greedy = torch.zeros_like(picks.confidence)
    second = pick(logits, Sampling(greedy, greedy, greedy, greedy), banned)
    bits = (found.confidence.view(torch.int32) for found in (picks, second))
    out.copy_(torch.stack([picks.token, second.token, *bits], 1), non_blocking=True)


def _filter(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    if not (top_k.any() or (top_p < 1).any()):
        return scores
    size = scores.shape[1]
    ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size).long()[:, None] - 1)
    probabilities = ranked.masked_fill(ranked < kth, -torch.inf).softmax(-1)
    before = probabilities.cumsum(-1) - probabilities
    kept = ((before <= top_p[:, None]) | (top_p[:, None] >= 1)).sum(-1, keepdim=True)
    return scores.masked_fill(scores < torch.maximum(kth, ranked.gather(1, kept - 1)), -torch.inf)


def _gumbel(key: Tensor, size: int) -> Tensor:
    """Returns Gumbel noise that depends only on the key and the token id, not on other rows."""
    first, second = (key.long() & LOW_32).split(1, 1)
    ids = torch.arange(size, device=key.device)
    bits = _mix(_mix((ids * 0x9E3779B1 + first) & LOW_32) ^ second)
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -(-uniform.log()).log()


def _mix(bits: Tensor) -> Tensor:
    """Applies MurmurHash3's finaliser to 32-bit words held in int64."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & LOW_32
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & LOW_32
    return bits ^ (bits >> 16)
