"""Turns the decoding algorithms into data: which logits a pass reads, and which blanks it fills."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inference.config import Decoding
from inference.models.spec import ModelSpec
from inference.scheduling.draws import draw_keys
from inference.scheduling.lanes import Flags, Lanes, PassInput, Spans, TargetBlocks
from kernels.host import BLANK, UNREAD, Ints, Order

NEVER = 2.0  # a threshold that no confidence passes
COLDEST = 1e-4  # below this, dividing logits by the temperature can overflow

SETTINGS = np.dtype(
    [
        *((name, np.int32) for name in ("order", "steps", "window", "post_passes", "top_k")),
        *((name, np.float32) for name in ("threshold", "bound", "edit_threshold")),
        *((name, np.float32) for name in ("temperature", "top_p")),
        ("seed", np.int64),
    ]
)


Floats = NDArray[np.float32]


class RowSettings(NamedTuple):
    """A `kernels.pick.Sampling` on the host."""

    temperature: Floats
    top_k: Ints
    top_p: Floats
    key: Ints


class BlockRules(NamedTuple):
    """A `kernels.fill.Rules` on the host."""

    order: Ints
    quota: Ints
    threshold: Floats
    bound: Floats
    edit_threshold: Floats


class Moments(NamedTuple):
    """How far the blocks that a pass predicts have come."""

    lanes: Ints
    current: Ints
    opening: Flags
    passes: Ints  # before this one, as is the next
    post_passes: Ints


class Aim(NamedTuple):
    """The blocks that a pass predicts."""

    starts: Ints
    before: Ints  # [lanes, block size]
    first_rows: Ints  # the row of the pass that predicts each block's first position
    settings: NDArray[Any]  # SETTINGS, as they hold in this pass


@dataclass(frozen=True)
class SamplingPlan:
    """What to sample after a pass's layers have run."""

    targets: TargetBlocks
    hidden_rows: Ints  # the rows of the pass whose logits are needed
    sampling: RowSettings
    pick_rows: Ints  # [lanes, block size]: each position's place in `hidden_rows`
    rules: BlockRules

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """All that the device needs of it."""
        return [self.hidden_rows, self.targets.before, self.pick_rows, *self.sampling, *self.rules]


def _settings(decoding: Decoding, block_size: int) -> dict[str, Any]:
    """Translates an algorithm into the parameters of the one rule in `kernels.fill`."""
    by_threshold = {
        "threshold": decoding.threshold,
        "order": Order.LEFTMOST if decoding.fallback == "leftmost" else Order.CONFIDENCE,
    }
    steps = {"steps": min(decoding.steps or block_size, block_size)}
    editing = {"edit_threshold": decoding.edit_threshold, "post_passes": decoding.max_post_steps}
    own: dict[str | None, dict[str, Any]] = {
        "threshold": by_threshold | steps,
        "static": steps,
        "sequential": steps | {"order": Order.LEFTMOST},
        "entropy_bounded": {"order": Order.ENTROPY, "bound": decoding.bound},
        "joint_threshold": by_threshold | editing,
        "insert_delete": by_threshold | editing,
        "self_speculation": by_threshold,
        "sub_block_threshold": by_threshold | {"window": decoding.sub_block_size or block_size},
    }
    values = {
        "order": Order.CONFIDENCE,
        "steps": block_size,
        "window": block_size,
        "post_passes": 0,
        "top_k": decoding.top_k,
        "threshold": NEVER,
        "bound": -1.0,
        "edit_threshold": NEVER,
        "temperature": decoding.temperature and max(decoding.temperature, COLDEST),
        "top_p": decoding.top_p,
        "seed": decoding.seed,
    } | own.get(decoding.algorithm, {})
    if decoding.constraint:  # a token that the grammar has accepted is never edited
        values |= {"edit_threshold": NEVER, "post_passes": 0}
    if decoding.choices:  # the label's probability needs each token's among the allowed ones
        values["window"] = 1
    return values


class Denoiser:
    """Fills blanks. A subclass that remembers more of a block keeps it in `Lanes.states`."""

    draft_tokens = 0  # the longest pass in which one block may stand in for another

    def __init__(self, spec: ModelSpec, lanes: Lanes) -> None:
        self._spec, self._lanes = spec, lanes
        self._settings = np.zeros(len(lanes.active), SETTINGS)
        self._offsets = np.arange(spec.block_size, dtype=np.int32)

    def configure(self, lane: int, decoding: Decoding) -> None:
        values = _settings(decoding, self._spec.block_size)
        self._settings[lane] = tuple(values[name] for name in SETTINGS.names or ())

    def extend(self, pass_input: PassInput) -> PassInput:
        """Returns the pass that is really run, which may have more blocks. Call it first."""
        return pass_input

    def rows_to_read(self, pass_input: PassInput) -> Ints | None:
        """Returns the rows of a pass that may predict a token. `begin` will ask for no others."""
        host, spec = pass_input.layout, self._spec
        if spec.token_causal:  # these networks compute every row anyway
            return None
        predicting = host.indices >= self._lanes.current[host.lanes] - spec.shifted
        whole = self._settings["edit_threshold"][host.lanes] < NEVER
        whole |= bool(spec.shifted or (spec.routing and spec.routing.pool))
        read = predicting[:, None] & (whole[:, None] | (pass_input.ids == spec.banned_id))
        # So the last layer still ends in a sum over the ranks, and needs no kernel for fewer rows.
        read[-1] = True
        return np.flatnonzero(read).astype(np.int32)

    def begin(self, spans: Spans) -> SamplingPlan | None:
        """Counts the pass, and returns what to sample from it, or None if it only encodes."""
        state = self._lanes
        chosen: Any = np.flatnonzero(spans.denoising | spans.opening)
        if not len(chosen):
            return None
        lanes, current, opening = spans.lanes[chosen], spans.current[chosen], spans.opening[chosen]
        moments = Moments(lanes, current, opening, state.passes[lanes], state.post_passes[lanes])
        plan = self._plan(moments, self._aim(spans, chosen))
        state.passes[lanes] += ~opening
        state.post_passes[lanes] += plan.targets.edit_only[: len(lanes)]
        return plan

    def _plan(self, moments: Moments, aim: Aim) -> SamplingPlan:
        state, size, offsets = self._lanes, self._spec.block_size, self._offsets
        lanes, current, opening, passes, post_passes = moments
        starts, before, first_rows, settings = aim
        blank = before == BLANK
        positions = starts[:, None] + offsets
        generated = positions >= state.prompt_length[lanes, None]
        editing = settings["edit_threshold"] < NEVER

        # Blanks are read in the leftmost window that has any.
        window = settings["window"]
        read = blank & (offsets < ((blank.argmax(1) // window + 1) * window)[:, None])
        if editing.any():
            # A first token that the previous block predicts is never edited.
            editable = generated & ~blank & (offsets >= (self._spec.shifted or self._spec.seeded))
            read |= editable & editing[:, None]
        owner, offset = read.nonzero()
        pick_rows = np.full(read.shape, UNREAD, np.int32)
        pick_rows[owner, offset] = np.arange(len(owner))
        hidden_rows = first_rows[owner] + offset

        temperature = settings["temperature"]
        keys = np.zeros((len(owner), 2), np.int32)
        if temperature.any():
            bits = draw_keys(settings["seed"][owner], positions[owner, offset], passes[owner])
            keys = bits.view(np.int32).reshape(-1, 2)
        steps = settings["steps"]
        quota = np.maximum(size // steps + (passes < size % steps), 1)

        edit_only = ~blank.any(1)
        # With shifted logits, opening a block of one token completes it, and it cannot be edited.
        last_pass = opening | (post_passes + edit_only >= settings["post_passes"])
        targets = TargetBlocks(
            lanes=lanes,
            current=current,
            starts=starts,
            before=before,
            generated=generated,
            edit_only=edit_only,
            last_pass=last_pass,
            stops_early=~editing & self._spec.stops_early,
            stop_ids=state.stop_ids[lanes, None],
        )
        filters = settings["top_k"][owner], settings["top_p"][owner]
        sampling = RowSettings(temperature[owner], *filters, keys)
        limits = (settings[name] for name in ("threshold", "bound", "edit_threshold"))
        rules = BlockRules(settings["order"], quota, *limits)
        return SamplingPlan(targets, hidden_rows.astype(np.int32), sampling, pick_rows, rules)

    def finish(self, plan: SamplingPlan, blocks: Ints) -> Ints:
        """Returns the targets' new blocks, given the device's. It runs while the GPU waits."""
        return blocks

    def apply(self, plan: SamplingPlan, blocks: Ints) -> Flags:
        """Stores the targets' new blocks. Returns which have output."""
        return self._lanes.apply(plan.targets, blocks)

    def _aim(self, spans: Spans, chosen: Ints) -> Aim:
        lanes, current, opening = spans.lanes[chosen], spans.current[chosen], spans.opening[chosen]
        size, settings = self._spec.block_size, self._settings_in_pass(lanes, opening)
        first_blocks = (spans.end - spans.first).cumsum()[chosen] - ~opening
        first_rows = first_blocks * size - self._spec.shifted
        return Aim(current * size, self._lanes.blocks[lanes, current], first_rows, settings)

    def _settings_in_pass(self, lanes: Ints, opening: Flags) -> NDArray[Any]:
        settings = self._settings.take(lanes)
        if self._spec.shifted and opening.any():  # a block's first token is the likeliest one
            settings["window"][opening], settings["temperature"][opening] = 1, 0
        return settings
