"""The tiny checkpoints, and copies of them that a test may change."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from inference.config import EngineConfig
from inference.models.checkpoint import open_checkpoint
from inference.models.weights import WeightReader
from tests.paths import CHECKPOINTS


def opened(family, **settings):
    return open_checkpoint(EngineConfig(model=CHECKPOINTS / family, **settings))


def published_tensors(folder):
    shards = (load_file(file) for file in folder.glob("model*.safetensors"))
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


class ModelFolder:
    def __init__(self, family, path):
        self.path = Path(shutil.copytree(CHECKPOINTS / family, path))

    def __truediv__(self, name):
        return self.path / name

    def json(self, file):
        return json.loads((self / file).read_text())

    def edit(self, file="config.json", **changes):
        """A value of None removes its key."""
        values = {**(self.json(file) if (self / file).exists() else {}), **changes}
        kept = {key: value for key, value in values.items() if changes.get(key, 0) is not None}
        (self / file).write_text(json.dumps(kept))
        return self

    def remove(self, *patterns):
        for pattern in patterns:
            for file in self.path.glob(pattern):
                file.unlink()
        return self

    def replace_tensors(self, changes):
        tensors = {**published_tensors(self.path), **changes}
        self.remove("model*.safetensors*")
        kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, self / "model.safetensors")
        return self

    def open(self, **settings):
        return open_checkpoint(EngineConfig(model=self.path, **settings))

    def reader(self, **settings):
        return WeightReader(self.open(**settings), "cpu", torch.float32)
