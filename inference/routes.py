"""Which attention kernel serves which kind of pass."""

import logging
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from inference.errors import InvalidInput
from inference.lanes import Batch
from inference.loading import Model
from kernels.attention import Attention, GraphAttention, ReferenceAttention

logger = logging.getLogger(__name__)

PROMPT_TOKENS = 1024  # from here on, wide tiles save more than a graph does
FLASHINFER_ROWS = 128  # query rows of one block that fill FlashInfer's widest tile


@dataclass(frozen=True)
class AttentionRoutes:
    denoising: Attention
    prompts: Attention
    in_graphs: GraphAttention | None

    def is_prompt(self, batch: Batch) -> bool:
        return batch.prompt_tokens >= PROMPT_TOKENS

    def eager(self, batch: Batch) -> Attention:
        return self.prompts if self.is_prompt(batch) else self.denoising


def choose_attention(name: str, model: Model, kv: Tensor) -> AttentionRoutes:
    """`kv` is one layer's, for its shape and type."""
    if not model.tuned:
        if name != "auto":
            raise InvalidInput("attention", f"{name} needs the tuned kernels, on a GPU")
        reference = ReferenceAttention(page_size=kv.shape[3])
        return AttentionRoutes(reference, reference, None)

    from kernels.attention_flashinfer import FlashInferAttention
    from kernels.attention_triton import TritonAttention

    spec, narrow = model.decoder.spec, TritonAttention(wide=False)
    obstacle = _flashinfer_obstacle(model)
    if name == "flashinfer":
        if obstacle:
            raise InvalidInput("attention", f"FlashInfer {obstacle}")
        flashinfer = FlashInferAttention(spec.heads, model.decoder.dtype, kv)
        return AttentionRoutes(flashinfer, flashinfer, flashinfer)
    if name == "auto" and spec.block_size * spec.heads // spec.kv_heads >= FLASHINFER_ROWS:
        if not obstacle:
            flashinfer = FlashInferAttention(spec.heads, model.decoder.dtype, kv)
            return AttentionRoutes(narrow, flashinfer, narrow)
        logger.info("Prompts use the Triton attention: FlashInfer %s", obstacle)
    return AttentionRoutes(narrow, TritonAttention(wide=True), narrow)


def _flashinfer_obstacle(model: Model) -> str | None:
    from torch.utils.cpp_extension import CUDA_HOME

    from kernels.attention_flashinfer import HEAD_DIMS

    decoder = model.decoder
    if decoder.device.type != "cuda" or decoder.dtype != torch.bfloat16:
        return "needs bfloat16 on a GPU"
    if decoder.spec.head_dim not in HEAD_DIMS:
        return f"has no kernel for heads of {decoder.spec.head_dim}"
    if find_spec("flashinfer") is None:
        return "is not installed"
    if CUDA_HOME is None:
        return "needs the CUDA toolkit's nvcc, on the path or under CUDA_HOME"
    return None
