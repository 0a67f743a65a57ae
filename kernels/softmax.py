"""Whole rows of logits for a self-conditioned model, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cap_logits(raw: Tensor, cap: float | None, spare: int) -> Tensor:
    """Returns float32 logits, softly capped if there is a `cap`, and `spare` impossible columns."""
    logits = raw.float()
    return F.pad((logits / cap).tanh_().mul_(cap) if cap else logits, (0, spare), value=-torch.inf)


def probabilities(logits: Tensor, temperatures: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Returns the softmax of each row's first `columns`, at its own temperature."""
    return (logits[:, :columns] / temperatures[:, None]).softmax(-1).to(dtype)
