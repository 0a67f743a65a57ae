"""The engine's settings. They need no torch, so the control plane checks its input with them."""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from inference.cache.config import CacheConfig
from inference.checks import check_number
from inference.errors import InvalidInput
from inference.parallel.devices import gpu_indices
from inference.settings import check_settings, setting, settings_of

__all__ = ["CacheConfig", "Decoding", "EngineConfig"]

FILLING_ALGORITHMS = (  # for every model that has a mask token
    "threshold",
    "static",
    "sequential",
    "entropy_bounded",
    "joint_threshold",
    "sub_block_threshold",
)
ALGORITHMS = (
    *FILLING_ALGORITHMS,
    *("insert_delete", "autoregressive", "self_speculation", "renoising"),
)
DTYPES = ("auto", "float32", "bfloat16")
QUANTIZATIONS = ("auto", "fp8")
KERNELS = ("auto", "reference", "tuned", "triton")
ATTENTIONS = ("auto", "flashinfer", "triton")
MAX_BLOCK_SIZE = 256
MAX_STOP_LENGTH = 1024
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
MAX_CONSTRAINT_LENGTH = 200_000  # characters
MAX_CHOICES = 1000
MAX_ALTERNATIVES = 20
MAX_BIASES = 1024
MAX_DRAFTS = 16


def _constraint(help: str, **details: Any) -> Any:
    return setting(None, help, per_request=True, max_characters=MAX_CONSTRAINT_LENGTH, **details)


def _schema_text(schema: dict[str, Any]) -> str:
    """Returns a schema as text, which keeps the order of its properties wherever it is stored."""
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _biases(given: dict[str, Any]) -> dict[int, float]:
    if len(given) > MAX_BIASES:
        raise InvalidInput("logit_bias", f"has {len(given)} ids, but the limit is {MAX_BIASES}")
    for token, bias in given.items():
        if not (token.isascii() and token.isdigit() and len(token) < 10):
            raise InvalidInput("logit_bias", f"keys must be token ids, not {token[:40]!r}")
        check_number("logit_bias", "null" if bias is None else bias, -100, 100)
    return {int(token): float(bias) for token, bias in given.items()}


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How one request is decoded. What is left as None comes from the model's defaults."""

    max_new_tokens: int | None = setting(None, "The longest answer, in tokens.", limits=(1,))
    algorithm: str | None = setting(
        None, "Which masked positions a pass fills.", choices=ALGORITHMS
    )
    steps: int | None = setting(None, "The most passes that filling a block takes.", limits=(1,))
    threshold: float | None = setting(None, "The confidence that fills a position.", limits=(0, 1))
    fallback: str | None = setting(
        None, "What to fill when too few pass the threshold.", choices=("best", "leftmost")
    )
    bound: float | None = setting(
        None, "For entropy_bounded and renoising: the nats filled in one pass."
    )
    edit_threshold: float | None = setting(
        None, "For algorithms that edit: the confidence that replaces a token.", limits=(0, 1)
    )
    max_post_steps: int | None = setting(
        None, "For those too: the most passes that edit a full block.", limits=(0, 1024)
    )
    sub_block_size: int | None = setting(
        None, "For sub_block_threshold: positions open at a time.", limits=(1, MAX_BLOCK_SIZE)
    )
    draft_adapter: bool | None = setting(
        None, "For self_speculation: draft with the adapter that comes with the model."
    )
    t_max: float | None = setting(
        None, "For renoising: the temperature of a block's first pass.", limits=(0, 100)
    )
    t_min: float | None = setting(
        None, "For renoising: the temperature that its passes fall towards.", limits=(0, 100)
    )
    stability: int | None = setting(
        None, "For renoising: the passes for which a final block must not have changed."
    )
    stop_entropy: float | None = setting(
        None, "For renoising: a final block's mean entropy is below this, in nats."
    )
    draw: str | None = setting(
        None, "For renoising: how a pass takes its tokens.", choices=("sample", "argmax")
    )
    temperature: float | None = setting(None, "0 takes the likeliest token.", limits=(0, 100))
    top_k: int | None = setting(None, "Sample among this many tokens. 0 keeps every token.")
    top_p: float | None = setting(
        None, "Sample among the likeliest tokens that make up this probability.", limits=(0, 1)
    )
    seed: int | None = setting(None, "Makes sampling repeatable.", limits=(-(2**63), 2**63 - 1))
    stop: tuple[str, ...] | None = setting(None, "Texts before which the answer ends.")
    stop_ids: tuple[int, ...] | None = setting(None, "Ids that end it, besides the model's own.")
    ignore_eos: bool | None = setting(None, "Run on past the model's own stop ids.")
    min_tokens: int | None = setting(None, "No stop id comes before this many tokens.")
    min_p: float | None = setting(
        None, "Sample among tokens with this share of the likeliest's probability.", limits=(0, 1)
    )
    presence_penalty: float | None = setting(
        None, "Taken from the logit of each token that is in the answer.", limits=(-2, 2)
    )
    frequency_penalty: float | None = setting(
        None, "Taken from a token's logit for each time it is in the answer.", limits=(-2, 2)
    )
    repetition_penalty: float | None = setting(
        None, "Above 1, makes tokens of the prompt and the answer less likely.", limits=(0.01, 100)
    )
    logit_bias: Mapping[int, float] | None = setting(
        None,
        "A JSON object of token ids, each with a number from -100 to 100 to add to its logit.",
        per_request=True,
        max_characters=64 * MAX_BIASES,
        convert=_biases,
    )
    skip_special_tokens: bool | None = setting(
        None, "Leave special tokens out of the text, as is the default."
    )
    logprobs: int | None = setting(
        None,
        "Report each output token's log-probability, with this many alternatives.",
        limits=(0, MAX_ALTERNATIVES),
        per_request=True,
    )
    prompt_logprobs: int | None = setting(
        None,
        "Report each prompt token's log-probability, with this many alternatives.",
        limits=(0, MAX_ALTERNATIVES),
        per_request=True,
    )
    # Given as an object or as its text, and kept as text.
    json_schema: Mapping[str, Any] | str | None = _constraint(
        "The answer is JSON that fits this JSON Schema.", convert=_schema_text
    )
    regex: str | None = _constraint("The whole answer matches this regular expression.")
    choices: tuple[str, ...] | None = _constraint(
        "The answer is one of these texts.", max_items=MAX_CHOICES
    )
    grammar: str | None = _constraint("The answer follows this grammar, in Lark or GBNF.")

    def __post_init__(self) -> None:
        check_settings(self)
        if not all(0 < len(text) <= MAX_STOP_LENGTH for text in self.stop or ()):
            raise InvalidInput("stop", f"each must have 1 to {MAX_STOP_LENGTH} characters")
        if self.choices is not None and not (self.choices and all(self.choices)):
            raise InvalidInput("choices", "must hold at least one text, and no empty one")
        self._check_one_constraint()

    def _check_one_constraint(self) -> None:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise InvalidInput(given[1], f"cannot be combined with {given[0]}")

    @property
    def constraint(self) -> str | None:
        """The name of the setting that constrains the answer, if there is one."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def check_as_defaults(self) -> None:
        """Raises InvalidInput if a setting is given that only a request may have."""
        for name, declared in settings_of(Decoding).items():
            if declared.per_request and getattr(self, name) is not None:
                raise InvalidInput(name, "belongs to a request, and cannot be a model's default")

    def over(self, defaults: "Decoding") -> "Decoding":
        """Returns these settings, with `defaults` wherever one is not set."""
        merged = copy(defaults)  # `replace` would check every value again
        vars(merged).update(pair for pair in vars(self).items() if pair[1] is not None)
        merged._check_one_constraint()
        return merged


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """One model on one device. What is left as None comes from the checkpoint or the machine."""

    model: str | PathLike[str]  # a folder, a hub id or "starter"
    device: str = "auto"  # "cpu", "cuda", "cuda:N", or "cuda:0,1" for `tensor_parallel`
    decoding: Decoding = field(default_factory=Decoding)  # overrides the family's defaults
    cache: CacheConfig = field(default_factory=CacheConfig)

    memory_fraction: float = setting(
        0.9, "The share of the GPU for its weights, passes and KV pool.", limits=(0.01, 1)
    )
    block_size: int | None = setting(
        None,
        "Tokens denoised together.",
        unset="the checkpoint's",
        limits=(1, MAX_BLOCK_SIZE),
        section="Decoding",
    )
    context_length: int | None = setting(
        None,
        "Prompt and answer together.",
        unset="the checkpoint's",
        limits=(2,),
        section="Decoding",
    )
    revision: str | None = setting(
        None, "A branch, tag or commit on the hub.", max_length=200, section="Weights"
    )
    adapter: str | PathLike[str] | None = setting(
        None, "A PEFT LoRA folder or hub id, merged at load.", max_length=1000, section="Weights"
    )
    dtype: str = setting(
        "auto", "auto is bfloat16 on a GPU and float32 on a CPU.", choices=DTYPES, section="Weights"
    )
    weight_dtype: str = setting(
        "auto",
        "fp8 quantises the layers' matrices and the head at load.",
        choices=QUANTIZATIONS,
        section="Weights",
    )
    kv_dtype: str = setting(
        "auto",
        "fp8 halves a page in every tier.",
        label="KV dtype",
        choices=QUANTIZATIONS,
        section="Weights",
    )
    max_running_requests: int | None = setting(
        None,
        "Requests that run at once.",
        unset="chosen for the device",
        limits=(1, 4096),
        section="Capacity",
    )
    max_pass_tokens: int | None = setting(
        None,
        "Prompt tokens in one pass.",
        unset="chosen for the device",
        limits=(1,),
        section="Capacity",
    )
    kernels: str = setting(
        "auto",
        "auto is tuned on a GPU in bfloat16, else reference. "
        "triton is tuned, without the CUDA kernels of an H100 or H200.",
        choices=KERNELS,
        section="Kernels",
    )
    attention: str = setting(
        "auto", "auto chooses a kernel for each pass.", choices=ATTENTIONS, section="Kernels"
    )
    cuda_graphs: bool = setting(
        True, "Replay passes as CUDA graphs.", label="CUDA graphs", section="Kernels"
    )
    deterministic: bool = setting(
        False, "Gives the same answer in any batch, at some cost in speed.", section="Kernels"
    )
    tensor_parallel: int = setting(
        1, "The GPUs of one worker that share the model.", limits=(1, 64), section="Capacity"
    )
    max_drafts: int | None = setting(
        None,
        "Guesses at a block's next states that one pass also runs. 0 turns speculation off.",
        unset="3 for a dense model on a GPU",
        limits=(0, MAX_DRAFTS),
        section="Decoding",
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike) or not str(self.model):
            raise InvalidInput("model", "must be a folder, a hub id or 'starter'")
        gpu_indices(str(self.device))
        check_settings(self)
        if self.deterministic and self.attention == "flashinfer":
            raise InvalidInput(
                "attention",
                "FlashInfer's sums depend on the batch; deterministic needs auto or triton",
            )
        if self.deterministic and self.tensor_parallel > 1:
            reason = "cannot be combined with tensor_parallel, whose sums depend on the batch"
            raise InvalidInput("deterministic", reason)
        self.decoding.check_as_defaults()


def uses_tuned_kernels(config: EngineConfig, *, on_gpu: bool) -> bool:
    """On a GPU only they are deterministic, so `auto` then takes them in float32 too."""
    if config.kernels == "auto":
        return on_gpu and (config.dtype != "float32" or config.deterministic)
    return config.kernels != "reference"
