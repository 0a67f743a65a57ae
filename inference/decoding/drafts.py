"""Guesses the states that a block will reach next, and keeps account of what guessing costs."""

from collections.abc import Container, Iterator, Sequence
from heapq import heappop, heappush

State = tuple[int, ...]  # a block's tokens and blanks
# A blank's offset, then each token that may fill it, with its probability.
Blank = tuple[int, Sequence[tuple[int, float]]]

MOST_TOKENS = 256  # in a pass with guesses; beyond this, a pass's time grows with its rows
# The rest are shares of one pass's time. A row's cost was derived from passes on an H100.
DENSE_ROW_COST, EXPERT_ROW_COST = 0.0013, 0.0045
ALLOWANCE = 0.01  # may be lost in every pass, to find out whether drafts have begun to pay
# Misses come in runs. A trial has credit for so many of them, and a full account for four trials.
TRIAL_MISSES, LEAST_TRIAL, MOST_TRIALS = 12, 0.5, 4


def likeliest_states(
    block: State, blanks: Sequence[Blank], avoided: Container[int] = ()
) -> Iterator[tuple[float, int, State]]:
    """Yields the states that fill the first few of `blanks`, the likeliest first.

    Each has its probability and the number of blanks filled, and follows those that lead to it.
    """
    heap = [(-1.0, 0, block)]
    while heap:
        score, depth, state = heappop(heap)
        if depth:
            yield -score, depth, state
        if depth < len(blanks):
            offset, tokens = blanks[depth]
            for token, probability in tokens:
                if token not in avoided:
                    filled = (*state[:offset], token, *state[offset + 1 :])
                    heappush(heap, (score * probability, depth + 1, filled))


class Budget:
    """Allows drafts while they have saved more than they cost.

    It counts rows and passes, and never time, so that the same work gets the same drafts.
    """

    def __init__(self, row_cost: float, guessing_cost: float) -> None:
        """`guessing_cost` is for the host's work on the guesses of one request."""
        self._row_cost, self._guessing_cost = row_cost, guessing_cost
        self._trial = max(TRIAL_MISSES * guessing_cost, LEAST_TRIAL)
        self._credit = self._most = MOST_TRIALS * self._trial
        self._open = True

    def allows(self) -> bool:
        """Says whether a pass may have drafts. Ask once for each pass."""
        self._credit = min(self._credit + ALLOWANCE, self._most)
        self._open = self._credit > (0 if self._open else self._trial)
        return self._open

    def least_probability(self, rows: int, requests: int) -> float:
        """Returns how likely a draft must be. It saves one request a pass, but delays them all."""
        return rows * self._row_cost * requests

    def charge(self, draft_rows: int, other_rows: int, guessers: int) -> None:
        """The host's work was measured to grow about as the root of the requests that guess."""
        row_cost = min(self._row_cost, 1 / other_rows)
        self._credit -= draft_rows * row_cost + guessers**0.5 * self._guessing_cost

    def reward(self, saved_passes: int, requests: int) -> None:
        self._credit += saved_passes / requests
