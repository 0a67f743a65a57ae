"""Exact speculation: a pass also runs drafts, which are states that a block may reach next.

A draft is decoded exactly as the state would be in a pass of its own. So when decoding does reach
that state, the result is ready, and a pass is saved. Drafts never change which states are reached.

A draft that has no blank left runs the next block's first pass. One with a stop id is never made,
so that an answer cannot end between two drafts.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from inference.config import Decoding
from inference.decoding.denoise import NEVER, Aim, Denoiser, Moments, SamplingPlan
from inference.decoding.drafts import MOST_TOKENS, Blank, Budget, State, likeliest_states
from inference.decoding.extras import uses_extras
from inference.models.spec import ModelSpec
from inference.scheduling.lanes import Flags, Lanes, PassInput
from kernels.host import BLANK, UNREAD, HostLayout, Ints, Order

# What a lane's algorithm allows, and whether it has settings that drafts cannot follow.
GUESSES, EDITS, EXTRAS = 1, 2, 4


class Draft(NamedTuple):
    lane: int
    state: State  # of the lane's current block
    passes: int  # that the block that it predicts would have had
    advances: bool  # it predicts the next block
    blocks: list[State]  # that it adds to the pass


@dataclass(frozen=True)
class SpeculativePlan(SamplingPlan):
    """Its last targets are those of the drafts."""

    drafts: list[Draft]
    opening: Flags  # of each target
    guessing: bool
    # If so, the sampler puts here [rows, 4]: each row's token and runner-up, and their confidences.
    ranked: list[Ints] = field(default_factory=list)
    reached: list[int] = field(default_factory=list)  # the drafts' targets that count, in order


class Speculator(Denoiser):
    def __init__(
        self, spec: ModelSpec, lanes: Lanes, max_drafts: int, guesses: bool, budget: Budget
    ) -> None:
        """Without `guesses`, the only draft is the next block, beside one that may be final."""
        super().__init__(spec, lanes)
        self._max_drafts, self._guesses, self.budget = max_drafts, guesses, budget
        self.draft_tokens = MOST_TOKENS * guesses
        self._kinds = np.zeros(len(lanes.active), np.uint8)
        self._drawing: set[int] = set()  # lanes with a temperature
        self._empty: State = (BLANK,) * spec.block_size
        self._blanks: dict[int, list[Blank]] = {}  # by lane, as the last pass predicted them
        # Of the pass that is being launched: None unless it speculates.
        self._drafts: list[Draft] | None = None
        self._first_blocks: list[int] = []  # the block of the pass that each draft predicts
        self._places: list[int] = []  # where each of the other blocks has moved to
        self._guessing = False

    def configure(self, lane: int, decoding: Decoding) -> None:
        super().configure(lane, decoding)
        own = self._settings[lane]  # its fields are numpy scalars, on which arithmetic is slow
        # Guesses fill one blank for each pass, which is all that such a quota promises.
        guesses = self._guesses and int(own["steps"]) == self._spec.block_size
        edits = float(own["edit_threshold"]) < NEVER
        self._kinds[lane] = GUESSES * guesses | EDITS * edits | EXTRAS * uses_extras(decoding)
        (self._drawing.add if own["temperature"] else self._drawing.discard)(lane)

    def extend(self, pass_input: PassInput) -> PassInput:
        state, host, size = self._lanes, pass_input.layout, self._spec.block_size
        blanks, self._blanks, self._drafts = self._blanks, {}, None
        room = MOST_TOKENS // size - len(host.lanes)
        # The budget is asked first, since a small model's pass feels even the cost of this lookup.
        kinds = int(np.bitwise_or.reduce(self._kinds[host.lanes])) if self.budget.allows() else 0
        if kinds & EXTRAS or not (kinds & EDITS or (kinds & GUESSES and room > 0)):
            state.spare = 0
            return pass_input
        [rows] = (host.indices == state.current[host.lanes]).nonzero()
        share = room // max(len(rows), 1) if kinds & GUESSES else 0
        if not len(rows) or not (share > 0 or kinds & EDITS):
            return pass_input

        self._guessing, self._drafts = share > 0, []
        state.spare = 2 * self._max_drafts if self._guessing else 1
        if not self._guessing:
            rows = rows[(state.blocks[host.lanes[rows], host.indices[rows]] != BLANK).all(1)]
        found = {}
        for row in rows.tolist():
            lane = host.lanes.item(row)
            if drafts := self._propose(lane, blanks.get(lane, []), share, len(rows)):
                found[row] = drafts
                self._drafts += drafts
        extended = self._insert(pass_input, found) if found else pass_input
        plain = pass_input.ids.size
        self.budget.charge(extended.ids.size - plain, plain, len(rows) * self._guessing)
        return extended

    def apply(self, plan: SamplingPlan, blocks: Ints) -> Flags:
        """Follows the drafts that decoding reaches, and stores the blocks as `Lanes.apply` does.

        In `blocks`, the other drafts are undone.
        """
        if not isinstance(plan, SpeculativePlan):
            return super().apply(plan, blocks)
        state, lanes, after = self._lanes, plan.targets.lanes.tolist(), blocks.tolist()
        plain = len(lanes) - len(plan.drafts)
        latest = {lane: row for row, lane in enumerate(lanes[:plain])}
        advanced: dict[int, int] = {}
        # A draft comes after all that lead to it, so one look at each is enough.
        for row, (lane, wanted, passes, advances, _) in enumerate(plan.drafts, plain):
            # Only draws depend on the number of a pass.
            on_time = advances or lane not in self._drawing or passes == state.passes[lane]
            if not on_time or tuple(after[latest[lane]]) != wanted:
                blocks[row] = plan.targets.before[row]
                continue
            plan.reached.append(row)
            (advanced if advances else latest)[lane] = row
            state.passes[lane] += not advances

        done = np.zeros(len(lanes), np.bool_)
        self._store(plan, latest, after, blocks, done)
        for lane in advanced:
            state.passes[lane] += not self._spec.shifted
        self._store(plan, advanced, after, blocks, done)
        self.budget.reward(len(plan.reached), plain)
        if plan.guessing:
            self._remember(plan, latest | advanced, after, done)
        return done

    def _store(
        self,
        plan: SpeculativePlan,
        targets: dict[int, int],
        after: list[list[int]],
        blocks: Ints,
        done: Flags,
    ) -> None:
        """Does as `Lanes.apply`, for one target of each of some lanes. The GPU is waiting."""
        state, judged = self._lanes, []
        for lane, row in targets.items():
            if plan.guessing and BLANK in after[row] and self._stops(lane).isdisjoint(after[row]):
                # With a blank and no stop id, it can only go on.
                state.blocks[lane, plan.targets.current.item(row)] = blocks[row]
            else:
                judged.append(row)
        if judged:
            rows = slice(judged[0], judged[0] + 1) if len(judged) == 1 else np.array(judged)
            done[rows] = state.apply(plan.targets.take(rows), blocks[rows])

    def _stops(self, lane: int) -> set[int]:
        return set(self._lanes.stop_ids[lane].tolist())

    def _remember(
        self, plan: SpeculativePlan, targets: dict[int, int], after: list[list[int]], done: Flags
    ) -> None:
        """Keeps the likeliest tokens for each blank that is left, in the order of filling."""
        tokens, confidences = plan.ranked[0], plan.ranked[0].view(np.float32)
        for lane, target in targets.items():
            if done.item(target) or not self._kinds.item(lane) & GUESSES:
                continue
            places = enumerate(zip(after[target], plan.pick_rows[target].tolist(), strict=True))
            rows = [(at, row) for at, (token, row) in places if token == BLANK and row != UNREAD]
            if plan.rules.order.item(target) != Order.LEFTMOST:
                rows.sort(key=lambda pair: -confidences.item(pair[1], 2))
            self._blanks[lane] = blanks = []
            for offset, row in rows[: self._max_drafts]:
                sure, of_rest = confidences.item(row, 2), confidences.item(row, 3)
                second = tokens.item(row, 1), (1 - sure) * of_rest
                blanks.append((offset, ((tokens.item(row, 0), sure), second)))

    def _propose(self, lane: int, blanks: list[Blank], share: int, requests: int) -> list[Draft]:
        """Returns a lane's drafts. Its guesses add at most `share` blocks to the pass."""
        state, size, edits = self._lanes, self._spec.block_size, self._kinds.item(lane) & EDITS
        current, passes = state.current.item(lane), state.passes.item(lane)
        block: State = tuple(state.blocks[lane, current].tolist())
        stops = self._stops(lane)
        paged = state.paged.item(lane) - current - 1  # blocks after the current one
        output = slice(max(state.prompt_length.item(lane) - current * size, 0), None)
        has_next = current + 1 < state.last.item(lane)
        next_block = [] if self._spec.shifted else [self._empty]
        if paged < len(next_block) or not stops.isdisjoint(block[output]):
            return []
        if BLANK not in block:  # this pass may only confirm it
            return [Draft(lane, block, 0, True, next_block)] if has_next else []

        drafts: list[Draft] = []
        left, least = min(share, paged), self.budget.least_probability(size, requests)
        for probability, depth, guess in likeliest_states(block, blanks, stops):
            if probability < least or left < 1 or len(drafts) == self._max_drafts:
                break
            full = BLANK not in guess
            added = [guess, *next_block] if full else [guess]
            worth = probability >= least * len(added) and len(added) <= left
            if worth and (not full or (has_next and not edits)):
                drafts.append(Draft(lane, guess, 0 if full else passes + depth, full, added))
                left -= len(added)
        return drafts

    def _insert(self, pass_input: PassInput, found: dict[int, list[Draft]]) -> PassInput:
        """Puts each lane's drafts after its current block, whose place in the pass is their key."""
        host, opens, mask = pass_input.layout, self._spec.shifted, self._spec.banned_id
        # For each block: its lane, index, trunk and fork, and its row among the old and added ids.
        table: list[tuple[int, ...]] = []
        added: list[list[int]] = []
        self._first_blocks, self._places, forked = [], [], False
        lanes = host.lanes.tolist()
        for row, (lane, current) in enumerate(zip(lanes, host.indices.tolist(), strict=True)):
            self._places.append(len(table))
            table.append((lane, index := current, 0, 0, row))
            for draft in found.get(row, ()):
                # A draft that adds only the next block follows the current one as it is.
                stands_in = bool(draft.blocks) and draft.blocks[0] is draft.state
                branch = (current, index + 1) if stands_in else (0, 0)
                forked |= stands_in
                for block in draft.blocks:
                    table.append((lane, index := index + 1, *branch, len(lanes) + len(added)))
                    added.append([mask if token == BLANK else token for token in block])
                self._first_blocks.append(len(table) - 1 + (opens and draft.advances))
        if not added:
            return pass_input

        columns = np.array(table, np.int32).T
        ids = np.concatenate([pass_input.ids, np.array(added, np.int32)]).take(columns[4], 0)
        branches = (columns[2], columns[3]) if forked else ()
        layout = HostLayout(columns[0], columns[1], host.page_table, (), branches)
        return PassInput(layout, ids, pass_input.prompt_tokens)

    def _plan(self, moments: Moments, aim: Aim) -> SamplingPlan:
        if (drafts := self._drafts) is None:
            return super()._plan(moments, aim)
        if drafts:
            moments, aim = self._with_drafts(moments, aim, drafts)
        plan = super()._plan(moments, aim)
        return SpeculativePlan(
            **vars(plan), drafts=drafts, opening=moments.opening, guessing=self._guessing
        )

    def _with_drafts(self, moments: Moments, aim: Aim, drafts: list[Draft]) -> tuple[Moments, Aim]:
        size, shifted = self._spec.block_size, self._spec.shifted
        rows = []
        plain = zip(*(column.tolist() for column in (*moments, aim.first_rows)), strict=True)
        for lane, current, opening, passes, post_passes, first_row in plain:
            last_block = (first_row + shifted) // size - opening
            earlier_drafts = self._places[last_block] - last_block
            first_row += earlier_drafts * size
            rows.append((lane, current, opening, passes, post_passes, first_row))
        for draft, first_block in zip(drafts, self._first_blocks, strict=True):
            current = self._lanes.current.item(draft.lane) + draft.advances
            opening, first_row = draft.advances and shifted, first_block * size - shifted
            rows.append((draft.lane, current, opening, draft.passes, 0, first_row))

        lanes, current, opens, passes, post_passes, first_rows = np.array(rows, np.int32).T
        opening = opens.astype(np.bool_)
        states = np.array([self._empty if d.advances else d.state for d in drafts], np.int32)
        before = np.concatenate([aim.before, states])
        settings = self._settings_in_pass(lanes, opening)
        moments = Moments(lanes, current, opening, passes, post_passes)
        return moments, Aim(current * size, before, first_rows, settings)
