"""Chooses the attention backends for denoising passes and for long prompts."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.errors import InvalidInput
from inference.execution.loader import Model
from inference.scheduling.lanes import PassInput
from kernels.attention import Attention, GraphAttention, ReferenceAttention, ReferenceTokenAttention
from kernels.attention_flashinfer import HEAD_DIMS, FlashInferAttention
from kernels.invariant import BlockwiseAttention

logger = logging.getLogger(__name__)

PROMPT_TOKENS = 1024  # from here on, wide tiles save more than a graph does
FLASHINFER_ROWS = 128  # query rows of one block that fill FlashInfer's widest tile


@dataclass(frozen=True)
class AttentionBackends:
    denoising: Attention
    prompts: Attention

    @property
    def in_graphs(self) -> GraphAttention | None:
        return self.denoising if isinstance(self.denoising, GraphAttention) else None

    def is_prompt(self, pass_input: PassInput) -> bool:
        return pass_input.prompt_tokens >= PROMPT_TOKENS

    def eager(self, pass_input: PassInput) -> Attention:
        return self.prompts if self.is_prompt(pass_input) else self.denoising


def choose_attention(name: str, model: Model, kv: Tensor) -> AttentionBackends:
    """Returns the backends for the `attention` setting. `kv` gives a layer's shape and dtype."""
    spec = model.decoder.spec
    if not model.tuned:
        if name != "auto":
            raise InvalidInput("attention", f"{name} needs the tuned kernels, on a GPU")
        plain = ReferenceTokenAttention if spec.token_causal else ReferenceAttention
        reference = (BlockwiseAttention if model.invariant else plain)(page_size=kv.shape[3])
        return AttentionBackends(reference, reference)

    from kernels.attention_triton import TritonAttention

    if model.invariant:
        invariant = TritonAttention(wide=False, invariant=True)
        return AttentionBackends(invariant, invariant)
    if name == "flashinfer":
        flashinfer = _open_flashinfer(model, kv)
        return AttentionBackends(flashinfer, flashinfer)
    if name == "auto" and model.hopper:
        from kernels.hopper.attention import HopperAttention, suits

        if suits(kv):
            size = spec.block_size
            return AttentionBackends(HopperAttention(False, size), HopperAttention(True, size))
    narrow = TritonAttention(wide=False)
    prompts: Attention = TritonAttention(wide=True)
    fills_a_tile = spec.unit * spec.heads // kv.shape[2] >= FLASHINFER_ROWS
    if name == "auto" and fills_a_tile and kv.dtype == model.decoder.dtype:
        try:
            prompts = _open_flashinfer(model, kv)
        except InvalidInput as obstacle:
            logger.warning("Long prompts use the Triton attention: %s", obstacle.reason)
    return AttentionBackends(narrow, prompts)


def _open_flashinfer(model: Model, kv: Tensor) -> GraphAttention:
    decoder, spec = model.decoder, model.decoder.spec
    if decoder.device.type != "cuda" or decoder.dtype != torch.bfloat16:
        raise InvalidInput("attention", "FlashInfer needs bfloat16 on a GPU")
    if kv.shape[4] not in HEAD_DIMS:
        raise InvalidInput("attention", f"FlashInfer has no kernel for heads of {kv.shape[4]}")
    try:
        return FlashInferAttention(spec.heads, decoder.dtype, kv)
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        reason = f"FlashInfer must be installed, with nvcc to compile its kernel ({cause})"
        raise InvalidInput("attention", reason) from error
