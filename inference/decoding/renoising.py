"""DiffusionGemma's decoding, which has no mask token.

A block starts as noise. Each pass draws every position, keeps the surest draws, and puts new noise
in the others. The block is final once its likeliest tokens are steady and sure.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from inference.config import Decoding
from inference.decoding.denoise import (
    COLDEST,
    BlockRules,
    Denoiser,
    Floats,
    RowSettings,
    SamplingPlan,
)
from inference.models.spec import ModelSpec
from inference.scheduling.draws import draw_keys
from inference.scheduling.lanes import Lanes, Spans, TargetBlocks
from inference.scheduling.token_lanes import TokenSpans
from kernels.host import BLANK, Ints


@dataclass
class Canvas:
    """What a block's passes remember."""

    hint: Any = None  # [block size, hidden] on the device: the last pass's expected embeddings
    likeliest: Ints | None = None
    steady: int = 0  # passes in a row that left `likeliest` as it was


class Draws(NamedTuple):
    """What a pass found for each row of logits."""

    likeliest: Ints
    drawn: Ints
    entropy: Floats


@dataclass(frozen=True)
class RenoisingPlan(SamplingPlan):
    """In `sampling`, a temperature is `schedule`'s, and negative where nothing is drawn."""

    schedule: Floats  # [rows]: this pass's temperature
    canvases: list[Canvas]
    draws: list[Draws] = field(default_factory=list)  # one, once the pass has ended


class Renoiser(Denoiser):
    def __init__(self, spec: ModelSpec, lanes: Lanes) -> None:
        super().__init__(spec, lanes)
        self._decodings: dict[int, Any] = {}  # complete, so that no setting is None

    def configure(self, lane: int, decoding: Decoding) -> None:
        super().configure(lane, decoding)
        self._decodings[lane] = decoding

    def begin(self, spans: Spans) -> RenoisingPlan | None:
        assert isinstance(spans, TokenSpans)
        state, size = self._lanes, self._spec.block_size
        if not len(chosen := np.flatnonzero(spans.denoising)):
            return None
        lanes, starts = spans.lanes[chosen], spans.current[chosen]
        settings, passes = self._settings[lanes], state.passes[lanes]
        state.passes[lanes] += 1
        schedule, drawing = [], []
        for lane, done in zip(lanes.tolist(), passes.tolist(), strict=True):
            state.states[lane] = state.states[lane] or Canvas()
            own = self._decodings[lane]
            temperature = own.t_min + (own.t_max - own.t_min) * (own.steps - done) / own.steps
            schedule.append(max(temperature * (own.temperature or 1), COLDEST))
            drawing.append(own.draw == "sample" and own.temperature > 0)

        shape = len(lanes), size
        edit_only, last_pass, stops_early = np.zeros((3, len(lanes)), np.bool_)
        targets = TargetBlocks(
            lanes=lanes,
            current=starts,
            starts=starts,
            before=np.full(shape, BLANK, np.int32),
            generated=np.ones(shape, np.bool_),
            edit_only=edit_only,
            last_pass=last_pass,
            stops_early=stops_early,
            stop_ids=state.stop_ids[lanes, None],
        )
        positions = starts[:, None] + self._offsets
        keys = draw_keys(settings["seed"][:, None], positions, passes[:, None])
        temperatures = np.array(schedule, np.float32)
        by_lane = (
            np.where(drawing, temperatures, -temperatures),
            settings["top_k"],
            settings["top_p"],
        )
        by_row: list[Any] = [values.repeat(size) for values in by_lane]
        unused: list[Any] = [np.zeros(0)] * len(BlockRules._fields)  # the host accepts the draws
        return RenoisingPlan(
            targets,
            hidden_rows=(spans.last_rows[chosen, None] - size + 1 + self._offsets).reshape(-1),
            sampling=RowSettings._make([*by_row, keys.view(np.int32).reshape(-1, 2)]),
            pick_rows=np.arange(positions.size, dtype=np.int32).reshape(shape),
            rules=BlockRules(*unused),
            schedule=temperatures.repeat(size),
            canvases=[state.states[lane] for lane in lanes.tolist()],
        )

    def finish(self, plan: SamplingPlan, blocks: Ints) -> Ints:
        assert isinstance(plan, RenoisingPlan)
        likeliest, drawn, entropies = (values.reshape(blocks.shape) for values in plan.draws[0])
        for target, lane in enumerate(plan.targets.lanes.tolist()):
            canvas, own, entropy = plan.canvases[target], self._decodings[lane], entropies[target]
            same = canvas.likeliest is not None and (canvas.likeliest == likeliest[target]).all()
            canvas.steady, canvas.likeliest = canvas.steady + 1 if same else 0, likeliest[target]
            settled = canvas.steady >= own.stability and entropy.mean() < own.stop_entropy
            if settled or self._lanes.passes[lane] >= own.steps:
                blocks[target], plan.targets.last_pass[target] = likeliest[target], True
                self._lanes.states[lane] = None
            else:
                order = entropy.argsort(kind="stable")
                accepted = order[: 1 + np.count_nonzero(entropy[order].cumsum() <= own.bound)]
                blocks[target] = BLANK
                blocks[target, accepted] = drawn[target, accepted]
        return blocks
