"""Holds the running requests as rows of arrays, so that a pass costs no Python per request.

A request's row is its lane. The GPU is idle from the end of one pass to the launch of the next.
Only `apply` and `next_input` run in that gap; everything else is done while a pass is in flight.
Lengths here count blocks.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inference.models.spec import ModelSpec
from inference.scheduling.request import PartialBlock, Request
from kernels.host import BLANK, HostLayout, Ints

Flags = NDArray[np.bool_]
NO_STOP = -2  # pads a lane's stop ids: neither a token nor a blank
AHEAD = 2  # the current block and the next, because the pass in flight may finish the current one


class Candidates(NamedTuple):
    """Every block that the next pass may need, whatever the result of the pass in flight."""

    lanes: Ints
    indices: Ints
    prompt_tokens: int


class PassInput(NamedTuple):
    """The input of one pass."""

    layout: HostLayout
    ids: Ints  # [blocks, block size], with the mask's id in the blanks
    prompt_tokens: int
    read: Ints | None = None  # if set, the other rows only write their KV


@dataclass(frozen=True)
class Spans:
    """What a pass does for each lane in it."""

    lanes: Ints
    first: Ints  # the lane's blocks from here up to `end` are in the pass
    end: Ints
    current: Ints  # the block that is being denoised
    opening: Flags  # with shifted logits: the pass predicts only that block's first token

    @property
    def denoising(self) -> Flags:
        return self.end > self.current


@dataclass(frozen=True)
class TargetBlocks:
    """The blocks that a pass may change, and the conditions under which each is finished."""

    lanes: Ints
    current: Ints
    starts: Ints  # each block's first position
    before: Ints  # [lanes, block size]
    generated: Flags  # [lanes, block size]: not prompt
    edit_only: Flags  # the block had no blanks, so the pass can only edit it
    last_pass: Flags  # no editing pass may follow this one
    stops_early: Flags  # a stop id with no blank to its left ends the block
    stop_ids: Ints  # [lanes, 1, stops]

    def take(self, rows: Ints | slice) -> "TargetBlocks":
        return TargetBlocks(*(column[rows] for column in vars(self).values()))


class Lanes:
    def __init__(self, count: int, spec: ModelSpec, page_size: int) -> None:
        self._spec, self._mask_id = spec, spec.banned_id
        self.span = spec.block_size // spec.unit  # a block's length, as lengths are counted here
        self.page_blocks = page_size // spec.unit
        longest = spec.context_length + 3 * spec.block_size * spec.token_causal
        # A multiple of 16 keeps the rows of the page table aligned.
        pages = -(-longest // (16 * page_size)) * 16
        self.page_table = np.zeros((count, pages), np.int32)
        self.stale_pages: set[int] = set()  # lanes whose row the device has not seen
        self.blocks = np.zeros((count, pages * self.page_blocks, spec.unit), np.int32)

        def column() -> Ints:
            return np.zeros(count, np.int32)

        self.encoded = column()  # blocks whose KV is stored, or will be by the pass in flight
        self.current = column()
        self.paged = column()  # blocks that have a page
        self.ahead = column()  # blocks that the next pass may need, from the current one on
        self.spare = 0  # blocks past those that every lane wants pages for, to hold drafts
        self.last = column()  # one past the request's last block
        self.passes = column()  # of the current block
        self.post_passes = column()
        self.states: list[Any] = [None] * count  # what else the denoiser knows of that block
        self.priority = np.zeros(count, np.int64)
        self.prompt_length = column()  # in tokens
        self.active = np.zeros(count, np.bool_)
        self.stop_ids = np.full((count, 1), NO_STOP, np.int32)
        self.free = list(reversed(range(count)))

    def assign(self, request: Request, matched_tokens: int) -> int:
        """Copies a request into a free lane, and returns the lane."""
        lane, size = self.free.pop(), self._spec.block_size
        known = request.known_tokens()
        current, last = len(known) // size, -(-request.end // size)
        tokens = self.blocks[lane].reshape(-1)
        tokens[: len(known)] = known
        tokens[len(known) : last * size] = BLANK
        self.current[lane] = current
        self._adopt(lane, request, matched_tokens // size, last)
        self._restore(lane, request)
        return lane

    def _adopt(self, lane: int, request: Request, encoded: int, last: int) -> None:
        self.encoded[lane], self.paged[lane] = encoded, 0
        self.last[lane], self.ahead[lane] = last, AHEAD * self.span
        self.prompt_length[lane] = request.prompt_length
        self.priority[lane], self.active[lane] = request.priority, True

        stops = list(request.stop_ids)
        if (missing := len(stops) - self.stop_ids.shape[1]) > 0:
            self.stop_ids = np.pad(self.stop_ids, ((0, 0), (0, missing)), constant_values=NO_STOP)
        self.stop_ids[lane] = NO_STOP
        self.stop_ids[lane, : len(stops)] = stops

    def _restore(self, lane: int, request: Request) -> None:
        """Goes on with the current block from where a preemption left it, if one did."""
        self.passes[lane] = self.post_passes[lane] = 0
        if partial := request.partial_block:
            self._current_block(lane)[:] = partial.tokens
            self.passes[lane], self.post_passes[lane] = partial.passes, partial.post_passes
        self.states[lane] = partial and partial.state

    def _current_block(self, lane: int) -> Ints:
        current = self.current[lane]
        return self.blocks[lane, current : current + self.span].reshape(-1)

    def answer(self, lane: int) -> Ints:
        """Returns a lane's output so far, with its current block and that block's blanks."""
        return self.blocks[lane, : self.current[lane] + 1].reshape(-1)[self.prompt_length[lane] :]

    def output(self, request: Request, block: list[int]) -> list[int]:
        """Returns the new output of a request, one of whose blocks is done."""
        return block[len(request.tokens) % len(block) :]

    def partial_block(self, lane: int) -> PartialBlock:
        passes = int(self.passes[lane]), int(self.post_passes[lane])
        return PartialBlock(self._current_block(lane).tolist(), *passes, self.states[lane])

    def set_pages(self, lane: int, slots: list[int]) -> None:
        known = self.paged[lane] // self.page_blocks
        self.page_table[lane, known : len(slots)] = slots[known:]
        self.paged[lane] = len(slots) * self.page_blocks
        self.stale_pages.add(lane)

    def wanted(self) -> Ints:
        """Returns the blocks that each lane would like to have pages for, before the next pass."""
        wanted = np.minimum(self.current + self.ahead, self.last)
        return np.minimum(wanted + self.spare, self.blocks.shape[1]) if self.spare else wanted

    def backlog(self, priority: int) -> int:
        """Returns the prompt blocks still to encode in lanes of at least this priority."""
        behind = self.current - self.encoded
        return int(behind[self.active & (behind > self.span) & (self.priority >= priority)].sum())

    def candidates(self, order: Ints, budget: int) -> Candidates:
        """Lists each lane's blocks, from its first without KV to the last that it may reach.

        Prompts share `budget`, in order.
        """
        lanes, end, prompt_tokens = self._reach(order, budget)
        counts = end - self.encoded[lanes]
        indices = (end - counts.cumsum(dtype=np.int32)).repeat(counts)
        indices += np.arange(len(indices), dtype=np.int32)
        return Candidates(lanes.repeat(counts), indices, prompt_tokens)

    def _reach(self, order: Ints, budget: int) -> tuple[Ints, Ints, int]:
        """Returns the active lanes, where each must end, and the prompt tokens among them."""
        lanes = order[self.active[order]]
        first, current, paged = self.encoded[lanes], self.current[lanes], self.paged[lanes]
        end = np.minimum(current + self.ahead[lanes] + (self.spare > 0), paged)
        behind = np.minimum(current, paged) - first  # forced tokens may run past a lane's pages
        prompt = behind * (behind > self.span)
        if (wanted := int(prompt.sum())) > budget:
            allowed = np.maximum(budget - (prompt.cumsum(dtype=np.int32) - prompt), 0)
            end = np.where(allowed < prompt, first + allowed, end)
        return lanes, end, min(wanted, budget) * self._spec.unit

    def next_input(self, candidates: Candidates) -> PassInput | None:
        """Builds the next pass: each lane's final blocks without KV, then its current block.

        With shifted logits, the current block is left out until its first token is known.
        """
        lanes, indices, prompt_tokens = candidates
        current = self.current[lanes]
        if self._spec.shifted:
            current -= self._lacks_first_token(lanes, indices) & (indices == current)
        wanted = (indices <= current) & self.active[lanes]
        lanes, indices = lanes[wanted], indices[wanted]
        if not len(lanes):
            return None
        ids = self.blocks[lanes, indices]
        ids[ids == BLANK] = self._mask_id
        return PassInput(HostLayout(lanes, indices, self.page_table), ids, prompt_tokens)

    def launched(self, pass_input: PassInput) -> Spans:
        """Records that a pass was launched, and returns what it does for each lane."""
        host = pass_input.layout
        lasts = np.flatnonzero(np.append(host.lanes[1:] != host.lanes[:-1], True))
        lanes, end = host.lanes[lasts], host.indices[lasts] + 1
        first, current = self.encoded[lanes], self.current[lanes]
        self.encoded[lanes] = np.minimum(end, current)
        opening = self._spec.shifted & (end == current) & self._lacks_first_token(lanes, current)
        return Spans(lanes, first, end, current, opening)

    def _lacks_first_token(self, lanes: Ints, indices: Ints) -> Flags:
        return self.blocks[lanes, indices, 0] == BLANK

    def apply(self, targets: TargetBlocks, after: Ints) -> Flags:
        """Stores the new blocks and advances past the final ones. Returns which have output."""
        lanes = targets.lanes
        self.blocks[lanes, targets.current] = after
        final, done = self._judge(targets, after)
        if len(moving := lanes[final]):
            self.current[moving] += 1
            self.passes[moving] = self.post_passes[moving] = 0
            self.active[moving] &= self.current[moving] < self.last[moving]
        return done

    def _judge(self, targets: TargetBlocks, after: Ints) -> tuple[Flags, Flags]:
        """Returns which blocks are final and which have output. A stop id switches its lane off."""
        blank = after == BLANK
        final = targets.last_pass & ~blank.any(1)
        if targets.edit_only.any():
            final |= targets.edit_only & (after == targets.before).all(1)
        done = final
        if (stops := after[:, :, None] == targets.stop_ids).any():
            reached = stops.any(2) & targets.generated & (blank.cumsum(1) == 0)
            stopped = reached.any(1) & (final | targets.stops_early)
            self.active[targets.lanes[stopped]] = False
            done = final | stopped
        return final, done

    def skip(self, lane: int, tokens: list[int]) -> None:
        """Writes whole blocks from the current one on, and advances past those with no blank."""
        size, current = self._spec.block_size, int(self.current[lane])
        self.blocks[lane].reshape(-1)[current * size : current * size + len(tokens)] = tokens
        self.current[lane] = current = current + (len(tokens) - tokens.count(BLANK)) // size
        if current == self.last[lane]:
            self.active[lane] = False
