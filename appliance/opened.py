"""Each model's config and tokenizer, opened once for each of its versions."""

import logging
import threading
import time
from collections import defaultdict

from appliance.models import ModelConfig
from inference.errors import CheckpointError, InvalidInput
from inference.models.checkpoint import Checkpoint, open_checkpoint

logger = logging.getLogger(__name__)

REOPEN_SECONDS = 30

# Model id -> (version, when it was opened, the checkpoint or None if it could not be read)
_opened: dict[int, tuple[int, float, Checkpoint | None]] = {}
_opening: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def checkpoint_of(model: ModelConfig) -> Checkpoint | None:
    """None if this machine cannot read it, as when the folder is only on the workers."""
    with _opening[model.pk]:
        version, opened_at, checkpoint = _opened.get(model.pk, (None, 0.0, None))
        is_recent = time.monotonic() < opened_at + REOPEN_SECONDS
        if version == model.version and (checkpoint or is_recent):
            return checkpoint
        try:
            checkpoint = open_checkpoint(model.engine_config(), weights=False)
        except (CheckpointError, InvalidInput) as error:
            logger.warning("Workers alone will check the prompts of %s: %s", model, error)
            checkpoint = None
        _opened[model.pk] = (model.version, time.monotonic(), checkpoint)
        return checkpoint
