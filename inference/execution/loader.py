"""Loads a model onto its device, as an EngineConfig describes it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from inference.config import EngineConfig, uses_tuned_kernels
from inference.errors import CapacityError, InvalidInput
from inference.execution.memory import available_bytes, gib
from inference.execution.sizing import weight_bytes
from inference.models.checkpoint import Checkpoint, open_checkpoint
from inference.models.decoder import Decoder
from inference.models.families import FAMILIES
from inference.models.gemma import Gemma
from inference.models.location import Progress
from inference.models.nemotron import Nemotron
from inference.models.network import Network
from inference.models.sharding import shard_spec
from inference.models.sources import TensorSource
from inference.models.weights import WeightReader
from inference.parallel.devices import rank_gpus
from inference.parallel.group import Group, results
from kernels.suite import hopper_kernels, reference_kernels, tuned_kernels

log = logging.getLogger(__name__)

NETWORKS: dict[str, Callable[..., Network]] = {
    "decoder": Decoder,
    "nemotron": Nemotron,
    "gemma": Gemma,
}


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    decoder: Network
    tuned: bool
    kept_fp8: bool = False  # some matrices are in FP8 as they were published
    invariant: bool = False  # its kernels give a token the same result in any pass
    hopper: bool = False  # it uses the kernels of `kernels.hopper`
    group: Group | None = None  # the other ranks, if `decoder` is only a part; one engine uses it


def load_model(config: EngineConfig, progress: Progress | None = None) -> Model:
    choose_devices(config)  # fail before a download
    checkpoint = open_checkpoint(config, progress=progress)
    for choice in checkpoint.choices:
        log.log(logging.WARNING if choice.warning else logging.INFO, "%s: %s", config.model, choice)
    return build_model(config, checkpoint, None, progress)


def build_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    source: TensorSource | None = None,
    progress: Progress | None = None,
) -> Model:
    """Builds the network, with tensors from `source` or else from the checkpoint's files."""
    devices = choose_devices(config)
    if len(devices) == 1:
        return build_part(config, checkpoint, source, devices[0], 0, progress)
    group = Group(devices)
    try:
        loaded = group.ask("load", config, replace(checkpoint, tokenizer=None), source)
        model = build_part(config, checkpoint, source, devices[0], 0, progress)
        results(loaded)
        group.join()
    except BaseException:
        group.close()
        raise
    model.decoder.across_ranks = group.sum
    return replace(model, group=group)


def build_part(
    config: EngineConfig,
    checkpoint: Checkpoint,
    source: TensorSource | None,
    device: torch.device,
    rank: int,
    progress: Progress | None,
) -> Model:
    """Builds one rank's part of the network, which is all of it if there is only one rank."""
    spec = shard_spec(checkpoint.spec, config.tensor_parallel)
    on_gpu = device.type == "cuda"
    native = torch.bfloat16 if on_gpu else torch.float32
    dtype = native if config.dtype == "auto" else getattr(torch, config.dtype)
    invariant, tuned = config.deterministic, uses_tuned_kernels(config, on_gpu=on_gpu)
    if invariant and on_gpu and not tuned:
        raise InvalidInput("kernels", "on a GPU, only the tuned kernels can be deterministic")
    fp8 = config.weight_dtype == "fp8"
    if tuned and on_gpu:
        _check_generation(device, config)
    elif tuned and os.environ.get("TRITON_INTERPRET") != "1":
        raise InvalidInput("kernels", f"{config.kernels} needs a GPU; on a CPU, leave it at auto")

    fast_fp8 = tuned and on_gpu and dtype == native and _has_fp8_units(device)
    needed = weight_bytes(spec, dtype.itemsize, fp8, fp8 or fast_fp8)
    available = available_bytes(device, config.memory_fraction)
    if needed > available:
        raise CapacityError(
            f"the weights need {gib(needed)}, but {device} has {gib(available)} to give; "
            "free some memory, raise memory_fraction or tensor_parallel, or set weight_dtype to fp8"
        )
    reader = WeightReader(
        checkpoint,
        device,
        dtype,
        source=source,
        progress=progress,
        keep_fp8=fp8 or fast_fp8,
        rank=rank,
        ranks=config.tensor_parallel,
    )
    on_hopper = fast_fp8 and torch.cuda.get_device_capability(device) == (9, 0)
    hopper = on_hopper and config.kernels != "triton"
    make_kernels = hopper_kernels if hopper else tuned_kernels if tuned else reference_kernels
    network = NETWORKS[FAMILIES[checkpoint.spec.family].architecture.network]
    decoder = network(spec, reader, make_kernels(invariant), fp8)
    if on_gpu:
        torch.cuda.current_stream(device).synchronize()  # passes run on another stream
    return Model(checkpoint, decoder, tuned, reader.kept_fp8, invariant, hopper)


def choose_device(name: str) -> torch.device:
    return _devices(name, 1)[0]


def choose_devices(config: EngineConfig) -> list[torch.device]:
    """Returns the device of each rank."""
    return _devices(config.device, config.tensor_parallel)


def _devices(name: str, ranks: int) -> list[torch.device]:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return [torch.device("cpu")] * ranks
    if (last := max(indices := rank_gpus(name, ranks))) >= gpus:
        missing = name if ranks == 1 else f"cuda:{last} for {ranks} ranks"
        raise InvalidInput("device", f"there is no {missing}: torch sees {gpus} CUDA devices")
    return [torch.device("cuda", index) for index in indices]


def _has_fp8_units(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 9)


def _check_generation(device: torch.device, config: EngineConfig) -> None:
    capability = torch.cuda.get_device_capability(device)
    card = torch.cuda.get_device_name(device)
    if capability < (8, 0):
        raise InvalidInput("device", f"{card} has no bfloat16 units; set dtype to float32")
    for field in ("weight_dtype", "kv_dtype"):
        if getattr(config, field) == "fp8" and not _has_fp8_units(device):
            raise InvalidInput(field, f"{card} has no FP8 units; they begin with Ada and Hopper")
