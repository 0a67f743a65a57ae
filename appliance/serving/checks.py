"""Applies the engine's own rules to settings as they are saved, before a load can fail on them.

What depends on a worker's hardware, or on files that only the workers can read, is found at load.
"""

from contextlib import suppress

from appliance.models import CachePolicy, ModelConfig
from appliance.serving.catalogue import CATALOGUE
from appliance.serving.memory_estimate import read_spec
from inference.cache.config import events_address
from inference.config import MAX_BLOCK_SIZE, Decoding, EngineConfig, uses_tuned_kernels
from inference.errors import CheckpointError, InvalidInput
from inference.execution.sizing import page_size_for
from inference.models.checkpoint import STARTER
from inference.models.location import HUB_ID
from inference.scheduling.validation import token_ids
from inference.settings import settings_of

# The fields that the checks read. A change to any other is always saved.
MODEL_FIELDS = (
    *("source", "revision", "policy_id", "workers", "block_size", "context_length", "decoding"),
    *("attention", "kernels", "dtype", "deterministic", "tensor_parallel"),
)
POLICY_FIELDS = ("page_size", "device_tokens", "events_endpoint")


def check_model(model: ModelConfig) -> None:
    """Raises InvalidInput if no worker could load the model, or run its jobs."""
    config = model.engine_config()
    if config.attention != "auto" and not uses_tuned_kernels(config, on_gpu=True):
        raise InvalidInput("attention", f"{model.attention} needs the tuned kernels, in bfloat16")
    if config.attention == "flashinfer" and config.dtype == "float32":
        raise InvalidInput("attention", "FlashInfer needs bfloat16")
    if model.revision and model.source != STARTER and not HUB_ID.fullmatch(model.source):
        raise InvalidInput("revision", "applies only to a hub id, and the source is a folder")
    if _depends_on_checkpoint(config):  # reading it may call the hub
        with suppress(CheckpointError):
            _check_against_checkpoint(model, config.decoding)
    try:
        _check_cache(model)
    except InvalidInput as error:
        setting = error.field.replace("_", " ")
        raise InvalidInput("policy", f"the {setting} of {model.policy} {error.reason}") from None


def check_policy(policy: CachePolicy) -> None:
    """Raises InvalidInput if a saved policy would stop one of its enabled models from loading."""
    for model in policy.served_models.filter(enabled=True):
        try:
            _check_cache(model)
        except InvalidInput as error:
            if error.field in POLICY_FIELDS:
                raise InvalidInput(error.field, f"{error.reason}, for the model {model}") from None


def _depends_on_checkpoint(config: EngineConfig) -> bool:
    """Says whether the settings ask for something that not every model has."""
    decoding = config.decoding
    return any(
        (
            *(config.context_length, config.block_size, config.deterministic),
            *(config.tensor_parallel > 1, config.attention == "flashinfer"),
            *(decoding.algorithm, decoding.steps, decoding.stop_ids),
        )
    )


def _check_against_checkpoint(model: ModelConfig, decoding: Decoding) -> None:
    try:
        spec = read_spec(model)  # which applies the settings as a load does
        token_ids("stop_ids", decoding.stop_ids or (), spec.vocab_size)
    except InvalidInput as error:
        if error.field in settings_of(Decoding):
            raise InvalidInput("decoding", str(error)) from None
        raise


def _check_cache(model: ModelConfig) -> None:
    cache = model.policy.cache_config()
    if cache.page_size or (cache.device_tokens or MAX_BLOCK_SIZE) < MAX_BLOCK_SIZE:
        with suppress(CheckpointError):
            page_size_for(cache, _cached_unit(model))
    if cache.events_endpoint and model.enabled and (other := _other_publisher(model)):
        reason = f"is taken by {other} on the same worker, and each engine needs its own"
        raise InvalidInput("events_endpoint", reason)


def _cached_unit(model: ModelConfig) -> int:
    """Returns the tokens that a page must hold a multiple of."""
    entry = None if model.revision else CATALOGUE.get(model.source)
    try:
        known = entry or read_spec(model)
    except CheckpointError:  # only the workers can read it
        if model.block_size is None:
            raise
        return model.block_size
    return 1 if known.token_causal else model.block_size or known.block_size


def _other_publisher(model: ModelConfig) -> ModelConfig | None:
    """Returns an enabled model that publishes KV events at the same address on the same worker."""
    address = events_address(model.policy.events_endpoint)
    others = ModelConfig.objects.filter(enabled=True).exclude(pk=model.pk)
    for other in others.exclude(policy__events_endpoint="").select_related("policy"):
        meets = not model.workers or any(map(other.is_assigned_to, model.workers))
        if meets and events_address(other.policy.events_endpoint) == address:
            return other
    return None
