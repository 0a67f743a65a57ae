"""Whole rows of logits for a self-conditioned model, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.pick import Picks, capped


def cap_logits(raw: Tensor, cap: float | None, spare: int) -> Tensor:
    """Returns float32 logits, softly capped if there is a `cap`, and `spare` impossible columns."""
    return F.pad(capped(raw, cap), (0, spare), value=-torch.inf)


def probabilities(
    logits: Tensor, cap: float | None, temperatures: Tensor, likeliest: Picks, out: Tensor
) -> None:
    """Writes the softmax of each row's first columns, at its own temperature.

    `likeliest` was picked at those temperatures, and so has summed the rows already.
    """
    scores = capped(logits[:, : out.shape[1]], cap)
    below = scores - scores.gather(1, likeliest.token.long()[:, None])
    out.copy_((below / temperatures[:, None]).exp() * likeliest.confidence[:, None])
