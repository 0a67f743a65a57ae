"""A block-diffusion model at its plainest, to hold the engine against. It shares no code with it.

Every pass runs the whole sequence in float64 under an explicit mask: no cache, pages or batch.
"""

import json
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

# Choices closer than these may fall either way in float32.
LOGIT_MARGIN, PROBABILITY_MARGIN, ROUTER_MARGIN = 5e-3, 1e-6, 3e-6


class CloseCall(Exception):
    """The answer to this prompt depends on rounding, so it proves nothing."""


def insist(gap, margin):
    if abs(gap) < margin:
        raise CloseCall


def exceeds(a, b):
    """Compares two probabilities, whose errors shrink as they near 0 or 1."""
    insist(a - b, PROBABILITY_MARGIN + LOGIT_MARGIN * min(a, 1 - a))
    return a > b


class PlainModel:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        shards = map(load_file, folder.glob("*.safetensors"))
        self.weights = {name: t.double() for shard in shards for name, t in shard.items()}
        self.llada = self.config["model_type"] == "llada2_moe"
        recorded = json.loads((folder / "golden.json").read_text())
        self.mask_id, self.shifted = recorded["mask_id"], recorded["logits_shifted"]

    def logits(self, tokens, block_size):
        """[len(tokens), V], with the mask token ruled out."""
        embedding = self.weights[
            f"model.{'word_embeddings' if self.llada else 'embed_tokens'}.weight"
        ]
        blocks = torch.arange(len(tokens)) // block_size
        visible = blocks[:, None] >= blocks
        x = embedding[tokens]
        for index in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{index}"
            x = x + self.attention(self.norm(x, f"{at}.input_layernorm"), at, visible)
            h = self.norm(x, f"{at}.post_attention_layernorm")
            sparse = f"{at}.mlp.gate.weight" in self.weights
            x = x + (self.experts if sparse else self.mlp)(h, f"{at}.mlp")
        logits = self.norm(x, "model.norm") @ self.weights.get("lm_head.weight", embedding).T
        logits[:, self.mask_id] = -math.inf
        return logits

    def norm(self, x, name):
        mean_square = x.square().mean(-1, keepdim=True)
        return (
            self.weights[f"{name}.weight"] * x / (mean_square + self.config["rms_norm_eps"]).sqrt()
        )

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def attention(self, x, at, visible):
        n, g = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        if self.llada:
            at, norms, out = f"{at}.attention", ("query_layernorm", "key_layernorm"), "dense"
            fused = self.linear(x, f"{at}.query_key_value")
        else:
            at, norms, out = f"{at}.self_attn", ("q_norm", "k_norm"), "o_proj"
            fused = torch.cat([self.linear(x, f"{at}.{name}_proj") for name in "qkv"], -1)
        q, k, v = fused.unflatten(-1, (n + 2 * g, -1)).transpose(0, 1).split([n, g, g])
        if f"{at}.{norms[0]}.weight" in self.weights:
            q, k = self.norm(q, f"{at}.{norms[0]}"), self.norm(k, f"{at}.{norms[1]}")
        q, k = self.rotate(q), self.rotate(k)
        k, v = k.repeat_interleave(n // g, 0), v.repeat_interleave(n // g, 0)
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)
        return self.linear((scores.softmax(-1) @ v).transpose(0, 1).flatten(1), f"{at}.{out}")

    def rotate(self, x):
        half = x.shape[-1] // (4 if self.llada else 2)
        theta = self.config.get("rope_parameters", self.config)["rope_theta"]
        angles = torch.arange(x.shape[1])[:, None] * theta ** (-torch.arange(half).double() / half)
        u, v, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], -1)

    def mlp(self, x, at):
        gated = F.silu(self.linear(x, f"{at}.gate_proj")) * self.linear(x, f"{at}.up_proj")
        return self.linear(gated, f"{at}.down_proj")

    def experts(self, x, at):
        config, gate = self.config, self.linear(x, f"{at}.gate")
        scores = rank = gate.sigmoid() if self.llada else gate.softmax(-1)
        if self.llada:
            rank = (scores + self.weights[f"{at}.gate.expert_bias"]).unflatten(
                -1, (config["n_group"], -1)
            )
            kept = self.best(rank.topk(2).values.sum(-1), config["topk_group"])
            rank = rank.masked_fill(~kept[..., None], -math.inf).flatten(1)
        else:
            rank = gate
        shares = scores * self.best(rank, config["num_experts_per_tok"])
        shares = shares / shares.sum(-1, keepdim=True) * config.get("routed_scaling_factor", 1)
        mixed = sum(
            share[:, None] * self.mlp(x, f"{at}.experts.{expert}")
            for expert, share in enumerate(shares.T)
        )
        return mixed + self.mlp(x, f"{at}.shared_experts") if self.llada else mixed

    @staticmethod
    def best(scores, count):
        last, runner_up = scores.topk(count + 1).values[:, -2:].T
        insist((last - runner_up).min(), ROUTER_MARGIN)
        return scores >= last[:, None]


@dataclass(kw_only=True)
class PlainDecoder:
    """Greedy decoding of one prompt. The settings have the names that `Decoding` gives them."""

    model: PlainModel
    block_size: int
    stop_ids: frozenset
    max_new_tokens: int
    algorithm: str
    steps: int | None = None
    threshold: float | None = None
    fallback: str = "best"
    bound: float | None = None
    edit_threshold: float | None = None
    max_post_steps: int | None = None
    sub_block_size: int | None = None
    passes: int = field(default=0, init=False)

    def run(self, prompt):
        """The output ids and the finish reason. None stands for a blank."""
        tokens, size = list(prompt), self.block_size
        while True:
            start = len(tokens) - len(tokens) % size
            if self.model.shifted and start == len(tokens):
                tokens.append(self.argmax(self.model.logits(tokens, size)[-1]))
            tokens += [None] * (start + size - len(tokens))
            self.denoise(tokens, start, len(prompt))
            output = tokens[len(prompt) :][: self.max_new_tokens]
            for length, token in enumerate(output, 1):
                if token in self.stop_ids:
                    return output[:length], "stop"
            if len(output) == self.max_new_tokens:
                return output, "length"

    def denoise(self, tokens, start, prompt_length):
        editing, shift = self.algorithm == "joint_threshold", int(self.model.shifted)
        step = post_steps = 0
        while True:
            blanks = [p for p in range(start, len(tokens)) if tokens[p] is None]
            if not blanks and (not editing or post_steps == self.max_post_steps):
                return
            if shift and not editing and self.stop_ids & set(tokens[prompt_length : blanks[0]]):
                return
            masked = [self.model.mask_id if token is None else token for token in tokens]
            logits = self.model.logits(masked, self.block_size).roll(shift, 0)
            probabilities = logits.softmax(-1)
            confidence = probabilities.amax(-1).tolist()
            changed = self.choose(blanks, step, confidence, probabilities) if blanks else []
            for p in range(max(start + shift, prompt_length), len(tokens)) if editing else ():
                if p not in blanks and exceeds(confidence[p], self.edit_threshold):
                    changed += [p] if self.argmax(logits[p]) != tokens[p] else []
            for p in changed:
                tokens[p] = self.argmax(logits[p])
            self.passes, step, post_steps = self.passes + 1, step + 1, post_steps + (not blanks)
            if not changed:
                return

    def choose(self, blanks, step, confidence, probabilities):
        size, steps = self.block_size, self.steps or self.block_size
        quota = size // steps + (step < size % steps)
        if self.algorithm == "entropy_bounded":
            return self.least_entropy(blanks, torch.special.entr(probabilities).sum(-1).tolist())
        if self.algorithm == "sequential":
            return blanks[:quota]
        if self.algorithm == "sub_block_threshold":
            part = blanks[0] % size // self.sub_block_size
            blanks = [p for p in blanks if p % size // self.sub_block_size == part]
        if self.algorithm in ("sub_block_threshold", "joint_threshold"):
            quota = 1
        if self.algorithm != "static":
            sure = [p for p in blanks if exceeds(confidence[p], self.threshold)]
            if len(sure) >= quota:
                return sure
            if self.fallback == "leftmost":
                return blanks[:quota]
        ranked = sorted(blanks, key=lambda p: -confidence[p])
        if len(ranked) > quota:
            exceeds(confidence[ranked[quota - 1]], confidence[ranked[quota]])
        return ranked[:quota]

    def least_entropy(self, blanks, entropy):
        ranked = sorted(blanks, key=entropy.__getitem__)
        total = count = 0
        for p in ranked:
            total += entropy[p]
            insist(total - self.bound, LOGIT_MARGIN * self.bound)
            count += total < self.bound
        count = max(count, 1)
        if len(ranked) > count:
            last, runner_up = entropy[ranked[count - 1]], entropy[ranked[count]]
            insist(runner_up - last, 10 * PROBABILITY_MARGIN + LOGIT_MARGIN * last)
        return ranked[:count]

    @staticmethod
    def argmax(row):
        best = row.topk(2)
        insist(best.values[0] - best.values[1], LOGIT_MARGIN)
        return best.indices[0].item()
