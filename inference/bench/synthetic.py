"""Checkpoints with the published names and shapes, and seeded random weights.

Their text is noise, but the work is realistic: attention is sharp enough that masked positions
differ from each other, tokens spread over the experts, and a few positions pass a threshold of
0.95 in most passes. The weights are the same on every device of one kind.
"""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor

from inference.config import EngineConfig
from inference.execution.loader import Model, build_model, choose_device
from inference.models.checkpoint import Checkpoint, open_checkpoint
from inference.models.families import FAMILIES, GEMMA
from inference.models.shapes import tensor_shapes
from inference.models.sources import TensorSource
from inference.models.spec import ModelSpec

SHAPES = Path(__file__).parent / "shapes"
QK_NORM_GAIN = 2.5
LOGIT_STD = 11.0  # higher fills more tokens in a pass
SHARD_BYTES = 2 << 30


class RandomTensors(TensorSource):
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._shapes, self._device = tensor_shapes(spec), device
        self._is_gemma = FAMILIES[spec.family].architecture is GEMMA

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str) -> Tensor:
        shape = self._shapes[name]
        if name.endswith("bias"):
            return torch.zeros(shape)
        if len(shape) == 1:
            sharpens = any(part in name for part in ("q_norm", "k_norm", "query_", "key_"))
            # Gemma does not scale its scores.
            gain = QK_NORM_GAIN * shape[0] ** -0.25 if self._is_gemma else QK_NORM_GAIN
            return torch.full(shape, gain if sharpens else 1.0, dtype=torch.bfloat16)
        std = 1.0 if "embed" in name and not self._is_gemma else shape[-1] ** -0.5
        if name.endswith("_head.weight"):
            std *= LOGIT_STD
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return (torch.randn(shape, generator=generator, device=self._device) * std).bfloat16()


def _describe(shape: str, folder: Path, config: EngineConfig, layers: int | None) -> Checkpoint:
    settings = json.loads((SHAPES / f"{shape}.json").read_text())
    text = settings.get("text_config", settings)
    text["num_hidden_layers"] = layers or text["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    return open_checkpoint(replace(config, model=folder), weights=False)


def synthetic_model(config: EngineConfig, layers: int | None = None) -> Model:
    """Builds the shape that `config.model` names directly on its device, with no files."""
    with TemporaryDirectory() as folder:
        checkpoint = _describe(str(config.model), Path(folder), config, layers)
    source = RandomTensors(checkpoint.spec, choose_device(config.device))
    return build_model(config, checkpoint, source)


def write_checkpoint(config: EngineConfig, parent: Path) -> Path:
    """Writes a shape's random weights to a folder under `parent`, unless that exists."""
    folder = parent / str(config.model)
    if folder.exists():
        return folder
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    spec = _describe(str(config.model), partial, config, None).spec
    source = RandomTensors(spec, choose_device(config.device))
    names = list(source.shapes())
    shard: dict[str, Tensor] = {}
    weight_map: dict[str, str] = {}
    size = shards = 0
    for name in names:
        shard[name] = source.read(name).cpu()
        size += shard[name].nbytes
        if size >= SHARD_BYTES or name == names[-1]:
            shards += 1
            file = f"model-{shards:05d}.safetensors"
            save_file(shard, partial / file, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            shard, size = {}, 0
    index = {"metadata": {}, "weight_map": weight_map}
    (partial / "model.safetensors.index.json").write_text(json.dumps(index))
    return partial.rename(folder)
