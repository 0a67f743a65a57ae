"""Hands the blocks that a pass has finished to their requests, and collects their updates."""

from typing import Protocol

from inference.decoding.extras import Extras
from inference.decoding.plans import ExtrasPlan
from inference.decoding.speculation import SpeculativePlan
from inference.execution.accounting import Accounts
from inference.execution.runner import Pass
from inference.results import FinishReason, Phase, Update
from inference.scheduling.lanes import Flags, Lanes
from inference.scheduling.request import Request
from kernels.host import Ints


class Finish(Protocol):
    def __call__(
        self, request: Request, reason: FinishReason, text: str = "", error: str | None = None
    ) -> None: ...


class Delivery:
    def __init__(
        self,
        lanes: Lanes,
        by_lane: dict[int, Request],
        extras: Extras,
        accounts: Accounts,
        finish: Finish,
    ) -> None:
        self._lanes, self._by_lane, self._extras = lanes, by_lane, extras
        self._accounts, self._finish = accounts, finish
        self.updates: list[Update] = []

    def take_updates(self) -> list[Update]:
        updates, self.updates = self.updates, []
        return updates

    def deliver(self, ended: Pass, blocks: Ints, done: Flags) -> None:
        """`blocks` are the pass's targets as it left them, and `done` says which have output."""
        if ended.extras:
            self._deliver_extras(ended.extras, blocks, done)
        elif isinstance(ended.plan, SpeculativePlan):
            self._deliver_drafts(ended.plan, blocks, done)
        elif ended.plan:
            self._deliver_blocks(ended.plan.targets.lanes, blocks, done)

    def report(self, request: Request, text: str, end: FinishReason | None) -> None:
        """Passes on a request's new text, or ends it. It ends only once its prompt is scored."""
        if end is not None and request.scoring:
            request.ending, end = end, None
        if end is not None:
            self._finish(request, end, text)
        elif text:
            self.updates.append(request.update(text))

    def _deliver_blocks(self, lanes: Ints, blocks: Ints, done: Flags) -> None:
        for lane, block in zip(lanes[done].tolist(), blocks[done].tolist(), strict=True):
            self._accept(self._by_lane[lane], block)

    def _deliver_extras(self, plan: ExtrasPlan, blocks: Ints, done: Flags) -> None:
        """Log-probabilities go before the blocks, and wholly forced blocks after them."""
        for request in self._extras.record(plan, blocks):
            self.report(request, "", request.ending)
        self._deliver_blocks(plan.sampling.targets.lanes, blocks, done)
        for request, block in plan.forced_blocks():
            self._accept(request, block)
        for request, error in plan.failures:
            if request.result is None:
                self._finish(request, FinishReason.ERROR, error=error)

    def _deliver_drafts(self, plan: SpeculativePlan, blocks: Ints, done: Flags) -> None:
        """A saved pass counts unless its request had ended by then."""
        lanes, plain = plan.targets.lanes, slice(len(blocks) - len(plan.drafts))
        self._deliver_blocks(lanes[plain], blocks[plain], done[plain])
        for row in plan.reached:
            request = self._by_lane[lanes[row]]
            if request.result is None and not plan.opening[row]:
                self._accounts.record_saved(request)
            if done[row]:
                self._accept(request, blocks[row].tolist())

    def _accept(self, request: Request, block: list[int]) -> None:
        if request.result is None:
            self._accounts.counts["blocks"] += 1
            if request.phase is Phase.ENCODING:  # it has output without a denoising pass
                request.enter(Phase.DENOISING)
            self.report(request, *request.accept(self._lanes.output(request, block)))
