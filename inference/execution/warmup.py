"""Runs trial passes before an engine serves, to compile kernels and measure working memory."""

from typing import NamedTuple

import numpy as np
import torch

from inference.config import Decoding
from inference.execution.attention import PROMPT_TOKENS
from inference.execution.runner import Runner
from inference.models.network import Network
from inference.models.spec import ModelSpec
from inference.scheduling.request import PartialBlock, Request
from inference.text.detokenizer import TextStream
from kernels.host import BLANK

HEAD_VARIANTS = (16, 32, 64)  # rows; the head may be in no graph, and has a kernel for each


class WarmUp(NamedTuple):
    peak_bytes: int
    prompt_tokens: int  # of one pass that only encoded
    prompt_seconds: float


def warm_up(decoder: Network, runner: Runner, pass_tokens: int) -> WarmUp:
    """Runs the largest possible pass, then ever shorter prompts, and times a long one."""
    spec = decoder.spec
    for rows in HEAD_VARIANTS:
        decoder.logits(decoder.embedding.new_zeros(rows, spec.hidden))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    requests, tokens = len(runner.lanes.active), pass_tokens
    while True:
        _run(spec, runner, requests, tokens // spec.block_size)
        requests, tokens = 1, tokens // 2
        if tokens < PROMPT_TOKENS:
            break
    # This size has been compiled by now.
    timed = _run(spec, runner, 1, pass_tokens // 2 // spec.block_size)
    return WarmUp(torch.cuda.max_memory_allocated() - before, *timed)


def _run(spec: ModelSpec, runner: Runner, requests: int, prompt_blocks: int) -> tuple[int, float]:
    """Runs one trial pass, and returns its tokens and its seconds.

    Each request encodes one block and denoises the next, and the first requests also share
    `prompt_blocks`. The page table is still all zeros, so they all use one page.
    """
    lanes, size = runner.lanes, spec.block_size
    decoding = Decoding(max_new_tokens=1, seed=0).over(spec.defaults)
    used = []
    for arrival in range(requests):
        blocks = min(prompt_blocks + 1, (spec.context_length - 1) // size)
        prompt_blocks -= max(0, blocks - 1)
        tokens = blocks * size + spec.shifted  # shifted logits need the block's first token
        request = Request(
            "warm-up",
            [token % spec.vocab_size for token in range(min(tokens, spec.context_length - 1))],
            decoding,
            model_stop_ids=frozenset(),
            text=TextStream(None, ()),
            priority=0,
            arrival=arrival,
            cache_salt=None,
        )
        if spec.seeded:  # as if the block had been opened
            request.partial_block = PartialBlock([0] + [BLANK] * (size - 1), 0, 0, None)
        used.append(lane := lanes.assign(request, 0))
        lanes.paged[lane] = lanes.last[lane]
        runner.denoiser.configure(lane, decoding)
    pass_input = lanes.next_input(lanes.candidates(np.array(used, np.int32), budget=2**30))
    assert pass_input is not None
    (launched := runner.launch(pass_input)).wait()
    lanes.active[:] = False
    lanes.free += reversed(used)
    return pass_input.ids.size, launched.milliseconds() / 1e3
