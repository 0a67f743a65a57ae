"""The device's half of a denoiser: runs the head, picks tokens and fills the blocks."""

import numpy as np
import torch
from torch import Tensor

from inference.config import MAX_DRAFTS
from inference.decoding import drafts
from inference.decoding.denoise import SamplingPlan
from inference.decoding.insert_delete import EditingPlan
from inference.decoding.plans import ExtrasPlan
from inference.decoding.renoising import Draws, RenoisingPlan
from inference.decoding.speculation import SpeculativePlan
from inference.execution.cuda_graphs import MOST_TOKENS
from inference.execution.logits import CERTAIN, FLOAT_ROWS, LogitProcessor
from inference.execution.sampling_graphs import SamplingGraphs
from inference.execution.sizing import PLAIN_HEAD_ROWS, TUNED_HEAD_ROWS
from inference.execution.staging import Staging
from inference.models.gemma import Gemma
from inference.models.network import Network
from inference.scheduling.lanes import Lanes, PassInput
from kernels.fill import Rules
from kernels.host import Ints, Role
from kernels.logits import LAST_RESORT
from kernels.pick import Picks, Sampling


class Sampler:
    hints: Tensor | None = None  # for a pass's layout, if the model is self-conditioned
    targets_per_lane = 1
    # `_pick` may do more in some passes. It has graphs for each of these values of `_further`.
    variants: tuple[bool, ...] = (False,)

    def __init__(self, decoder: Network, lanes: Lanes, tuned: bool, pass_tokens: int) -> None:
        self._decoder, self._banned = decoder, decoder.spec.banned_id
        self._head_rows = TUNED_HEAD_ROWS if tuned else PLAIN_HEAD_ROWS
        device, kernels = decoder.device, decoder.kernels
        self._inputs, self._extra_inputs = Staging(device, kernels), Staging(device, kernels)
        shape = len(lanes.active) * self.targets_per_lane, decoder.spec.block_size
        self._blocks = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._further, self._graphs = False, dict[bool, SamplingGraphs]()

    def capture(self, hidden: Tensor) -> None:
        """Captures graphs for the small passes whose result is `hidden`."""
        self._graphs.clear()
        shared = hidden, self._decoder, len(self._blocks), torch.cuda.graph_pool_handle()
        for variant in self.variants:
            self._further = variant
            self._graphs[variant] = SamplingGraphs(self._sample, *shared)

    def sample(self, hidden: Tensor, plan: SamplingPlan, extras: ExtrasPlan | None) -> None:
        """Queues the work, and never waits for the device."""
        arrays, graphs = plan.arrays, self._graphs.get(self._further)
        if extras or not graphs or not graphs.replay(hidden, arrays):
            self._sample(hidden, self._inputs.put(arrays), extras)

    def _sample(
        self, hidden: Tensor, inputs: list[Tensor], extras: ExtrasPlan | None = None
    ) -> None:
        decoder, kernels = self._decoder, self._decoder.kernels
        hidden_rows, before, pick_rows, *settings = inputs
        sampling, rules = settings[: len(Sampling._fields)], settings[len(Sampling._fields) :]
        banned, parts, step = self._banned, [], self._head_rows
        processor = LogitProcessor(extras, self._extra_inputs, kernels, banned) if extras else None
        if processor and processor.needs_floats:
            step = min(step, FLOAT_ROWS)
        for start in range(0, len(hidden_rows), step):
            part, whole = slice(start, start + step), len(hidden_rows) <= step
            logits = decoder.logits(hidden.index_select(0, hidden_rows[part]))
            own = Sampling(*(sampling if whole else (values[part] for values in sampling)))
            parts.append(self._pick(logits, part, own, processor))
            del logits  # or two would be held at once
        picks = parts[0] if len(parts) == 1 else Picks(*map(torch.cat, zip(*parts, strict=True)))
        kernels.fill(before, pick_rows, picks, Rules(*rules), self._blocks[: len(before)])
        if processor:
            processor.download()

    def write_hints(self, pass_input: PassInput) -> None:
        """Fills `hints` for a pass that is about to run."""

    def blocks(self, plan: SamplingPlan | None) -> Ints:
        """Returns the memory that holds the new blocks once the pass has ended."""
        return self._blocks.numpy()[: len(plan.targets.lanes) if plan else 0]

    def _pick(
        self, logits: Tensor, part: slice, sampling: Sampling, processor: LogitProcessor | None
    ) -> Picks:
        if processor:
            return processor.pick(logits, part, sampling)
        return self._decoder.kernels.pick(logits, sampling, self._banned)


class SpeculativeSampler(Sampler):
    """Also brings each row's two likeliest tokens to the host, for the next pass's guesses."""

    targets_per_lane = 1 + MAX_DRAFTS
    variants = False, True

    def __init__(self, decoder: Network, lanes: Lanes, tuned: bool, pass_tokens: int) -> None:
        super().__init__(decoder, lanes, tuned, pass_tokens)
        # A pass that opens blocks, or carries the next ones, reads a few more rows than its limit.
        rows = 2 * drafts.MOST_TOKENS
        self._ranked = torch.empty(rows, 4, dtype=torch.int32, pin_memory=self._blocks.is_pinned())

    def sample(self, hidden: Tensor, plan: SamplingPlan, extras: ExtrasPlan | None) -> None:
        self._further = False
        if isinstance(plan, SpeculativePlan) and plan.guessing:
            self._further = True
            plan.ranked.append(self._ranked.numpy()[: len(plan.hidden_rows)])
        super().sample(hidden, plan, extras)

    def _pick(
        self, logits: Tensor, part: slice, sampling: Sampling, processor: LogitProcessor | None
    ) -> Picks:
        picks = super()._pick(logits, part, sampling, processor)
        if self._further:
            out = self._ranked[part.start : part.start + len(logits)]
            self._decoder.kernels.rank(logits, picks, self._banned, out)
        return picks


class RawSampler(Sampler):
    """Takes a drawn token's confidence from the logits before temperature and filters."""

    variants: tuple[bool, ...] = False, True

    def sample(self, hidden: Tensor, plan: SamplingPlan, extras: ExtrasPlan | None) -> None:
        self._further = bool(plan.sampling.temperature.any())
        super().sample(hidden, plan, extras)

    def _pick(
        self, logits: Tensor, part: slice, sampling: Sampling, processor: LogitProcessor | None
    ) -> Picks:
        picks = super()._pick(logits, part, sampling, processor)
        if not self._further:
            return picks
        greedy = sampling._replace(temperature=torch.zeros_like(sampling.temperature))
        best = self._decoder.kernels.pick(logits, greedy, self._banned)
        pair = logits.gather(1, torch.stack([picks.token, best.token], 1).long()).float()
        raw = best.confidence * (pair[:, 0] - pair[:, 1]).exp()
        return picks._replace(confidence=torch.where(picks.confidence == CERTAIN, CERTAIN, raw))


class EditingSampler(RawSampler):
    """Also finds each pick's runners-up, and keeps DELETE and SPLIT from the other algorithms."""

    variants = ()

    def __init__(self, decoder: Network, lanes: Lanes, tuned: bool, pass_tokens: int) -> None:
        super().__init__(decoder, lanes, tuned, pass_tokens)
        self._flags = Staging(decoder.device, decoder.kernels)

    def sample(self, hidden: Tensor, plan: SamplingPlan, extras: ExtrasPlan | None) -> None:
        assert isinstance(plan, EditingPlan)
        self._plain = self._flags.put([plan.plain])[0].bool() if plan.plain.any() else None
        self._ranked: list[Tensor] | None = None if plan.plain.all() else []
        super().sample(hidden, plan, extras)
        if self._ranked:
            # From a GPU, a copy that does not block goes to new pinned memory.
            plan.ranked.append(torch.cat(self._ranked).to("cpu", non_blocking=True).numpy())

    def _pick(
        self, logits: Tensor, part: slice, sampling: Sampling, processor: LogitProcessor | None
    ) -> Picks:
        if self._plain is not None:
            for token in self._decoder.spec.edit_ids:
                logits[:, token].masked_fill_(self._plain[part], -torch.inf)
        picks = super()._pick(logits, part, sampling, processor)
        if self._ranked is not None:
            ranked = [picks.token]
            for _ in range(2):
                logits.scatter_(1, ranked[-1].long()[:, None], LAST_RESORT)
                ranked.append(self._decoder.kernels.pick(logits, sampling, self._banned).token)
            self._ranked.append(torch.stack(ranked, 1))
        return picks


class RenoisingSampler(Sampler):
    """Brings every position's draw to the host, and keeps its expected embedding on the device."""

    variants = ()

    def __init__(self, decoder: Network, lanes: Lanes, tuned: bool, pass_tokens: int) -> None:
        super().__init__(decoder, lanes, tuned, pass_tokens)
        # Uncapped logits are in bfloat16, so twice the rows fit.
        self._lanes, self._head_rows = lanes, min(self._head_rows, 2 * FLOAT_ROWS)
        # Besides its share of the prompts, a lane has at most three blocks in a pass.
        tokens = pass_tokens + 3 * len(lanes.active) * decoder.spec.block_size
        self.hints = decoder.embedding.new_zeros(max(tokens, MOST_TOKENS), decoder.spec.hidden)

    def write_hints(self, pass_input: PassInput) -> None:
        assert self.hints is not None
        host, size = pass_input.layout, self._decoder.spec.block_size
        starts, _, roles = host.sights
        self.hints[: len(roles)].zero_()
        for row in np.flatnonzero((roles != Role.CONTEXT) & (starts == host.indices)).tolist():
            if (canvas := self._lanes.states[host.lanes[row]]) and canvas.hint is not None:
                self.hints[row : row + size] = canvas.hint

    def sample(self, hidden: Tensor, plan: SamplingPlan, extras: ExtrasPlan | None) -> None:
        decoder, kernels, banned = self._decoder, self._decoder.kernels, self._banned
        assert isinstance(plan, RenoisingPlan) and isinstance(decoder, Gemma)
        rows, schedule, *sampling = self._inputs.put(
            [plan.hidden_rows, plan.schedule, *plan.sampling]
        )
        processor = LogitProcessor(extras, self._extra_inputs, kernels, banned) if extras else None
        # A processor changes logits, so they must have been capped before it.
        head, cap = (
            (decoder.logits, None) if processor else (decoder.uncapped, decoder.spec.logit_cap)
        )
        parts, step = [], min(self._head_rows, FLOAT_ROWS) if processor else self._head_rows
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            logits = head(hidden.index_select(0, rows[part]))
            own = Sampling(*(values[part] for values in sampling))
            greedy = own._replace(temperature=-schedule[part])
            if processor:
                drawn = likeliest = processor.pick(logits, part, greedy)
            else:
                drawn = likeliest = kernels.pick(logits, greedy, banned, cap)
            if plan.sampling.temperature[part].max() > 0:
                drawn = kernels.pick(logits, own, banned, cap)
            hint = decoder.hints(logits, cap, schedule[part], likeliest)
            found = likeliest.token, drawn.token, drawn.entropy.view(torch.int32)
            parts.append((torch.stack(found, 1), hint))
            del logits
        draws, hints = map(torch.cat, zip(*parts, strict=True))
        for canvas, hint in zip(plan.canvases, hints.split(decoder.spec.block_size), strict=True):
            canvas.hint = hint
        best, tokens, entropy = draws.to("cpu", non_blocking=True).numpy().T
        plan.draws.append(Draws(best, tokens, entropy.view(np.float32)))
        if processor:
            processor.download()
