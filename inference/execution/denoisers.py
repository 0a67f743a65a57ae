"""Chooses the two halves of a model's decoding: the host's denoiser and the device's sampler."""

from inference.config import EngineConfig
from inference.decoding.denoise import Denoiser
from inference.decoding.drafts import DENSE_ROW_COST, EXPERT_ROW_COST, Budget
from inference.decoding.insert_delete import InsertDelete
from inference.decoding.renoising import Renoiser
from inference.decoding.seeded import SeededDenoiser
from inference.decoding.speculation import Speculator
from inference.execution.sampling import (
    EditingSampler,
    RawSampler,
    RenoisingSampler,
    Sampler,
    SpeculativeSampler,
)
from inference.models.network import Network
from inference.scheduling.lanes import Lanes

DEFAULT_DRAFTS = 3
# Measured on an H100: the host's work on guesses lasts as long as a read of so many bytes of
# weights. Even the smallest model's pass is long enough for it to cost no more than this share.
GUESSING_BYTES, MOST_GUESSING_COST = 5e8, 0.35


def choose_denoiser(
    config: EngineConfig, network: Network, lanes: Lanes
) -> tuple[Denoiser, type[Sampler]]:
    spec = network.spec
    if "insert_delete" in spec.algorithms:
        return InsertDelete(spec, lanes), EditingSampler
    if "renoising" in spec.algorithms:
        return Renoiser(spec, lanes), RenoisingSampler
    if spec.seeded:
        return SeededDenoiser(spec, lanes), RawSampler

    on_gpu, dense, asked = network.device.type == "cuda", spec.routing is None, config.max_drafts
    if not (max_drafts := DEFAULT_DRAFTS * on_gpu if asked is None else asked):
        return Denoiser(spec, lanes), Sampler
    # A guess reaches more experts, which costs about what it saves. FlashInfer cannot hide one
    # draft from another.
    guesses = (dense or asked is not None) and config.attention != "flashinfer"
    guessing_cost = min(GUESSING_BYTES / network.nbytes, MOST_GUESSING_COST) * on_gpu
    budget = Budget(DENSE_ROW_COST if dense else EXPERT_ROW_COST, guessing_cost)
    return Speculator(spec, lanes, max_drafts, guesses, budget), SpeculativeSampler
