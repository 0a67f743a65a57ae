"""Random inputs for the kernels. On a CPU, Triton interprets them, small and in float32."""

import numpy as np
import pytest
import torch

from kernels.host import PADDING, HostLayout
from kernels.layout import Layout
from kernels.linear import GROUP, Quantized, quantize
from tests.conftest import HAS_GPU

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
TOLERANCE = 8e-3 if HAS_GPU else 1e-5


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


needs_hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
    ),
]


def randn(*shape, scale=1.0, dtype=DTYPE):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def in_groups(weight):
    """An FP8 matrix in which the scales of a row differ widely."""
    groups = quantize(weight.unflatten(-1, (-1, GROUP)))
    return Quantized(groups.values.flatten(-2), groups.scales * 2 * torch.rand_like(groups.scales))


def make_layout(runs, block_size, page_size, padding=0):
    """`runs` has each lane's (first block, blocks). Returns both layouts and the slots used."""
    pages = [-(-(first + count) * block_size // page_size) for first, count in runs]
    slots = np.random.default_rng(0).permutation(sum(pages))
    table = np.zeros((len(runs), max(pages)), np.int32)
    for lane, own in enumerate(np.split(slots, np.cumsum(pages)[:-1])):
        table[lane, : len(own)] = own
    lanes = np.concatenate([[lane] * count for lane, (_, count) in enumerate(runs)])
    indices = np.concatenate([np.arange(first, first + count) for first, count in runs])
    host = HostLayout(lanes.astype(np.int32), indices.astype(np.int32), table)
    arrays = (
        np.pad(host.lanes, (0, padding), constant_values=PADDING),
        np.pad(host.indices, (0, padding)),
        table,
    )
    layout = Layout(block_size, *(torch.from_numpy(array).to(DEVICE) for array in arrays))
    return layout, host, len(slots)


def make_kv(slots, kv_heads, page_size, dim, dtype=DTYPE):
    """One layer of a pool of two, so that its slots are not neighbours."""
    return randn(slots, 2, 2, kv_heads, page_size, dim, dtype=dtype)[:, 1]
