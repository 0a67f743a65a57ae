import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
CHECKPOINTS = Path(__file__).parent / "fixtures" / "checkpoints"

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# Tiny models gain nothing from threads, and lose much when other processes want the cores.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
