"""Frozen, validated settings. No torch: the control plane checks its input with these too."""

from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import TypeVar

from inference.cache.config import CacheConfig
from inference.checks import check_int, check_number, choose
from inference.errors import InvalidInput

__all__ = ["CacheConfig", "Decoding", "EngineConfig"]

ALGORITHMS = (
    "threshold",
    "static",
    "sequential",
    "entropy_bounded",
    "joint_threshold",
    "sub_block_threshold",
)
FALLBACKS = ("best", "leftmost")
DTYPES = ("auto", "float32", "bfloat16")
QUANTIZATIONS = ("auto", "fp8")
KERNELS = ("auto", "reference", "tuned")
ATTENTIONS = ("auto", "flashinfer", "triton")
MAX_BLOCK_SIZE = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How one request is decoded. What is left as None comes from the model's defaults."""

    max_new_tokens: int | None = None
    algorithm: str | None = None
    steps: int | None = None  # passes in which the quota alone would fill a block
    threshold: float | None = None
    fallback: str | None = None  # which positions fill the quota when too few pass the threshold
    bound: float | None = None  # entropy_bounded, in nats
    edit_threshold: float | None = None
    max_post_steps: int | None = None
    sub_block_size: int | None = None
    temperature: float | None = None
    top_k: int | None = None  # 0 keeps every token
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] | None = None
    stop_ids: tuple[int, ...] | None = None  # besides the model's own
    ignore_eos: bool | None = None  # run on past the model's own stop ids

    def __post_init__(self) -> None:
        check_int("max_new_tokens", self.max_new_tokens, 1)
        check_int("steps", self.steps, 1)
        check_number("threshold", self.threshold, 0, 1)
        check_number("bound", self.bound, 0)
        check_number("edit_threshold", self.edit_threshold, 0, 1)
        check_int("max_post_steps", self.max_post_steps, 0, 1024)
        check_int("sub_block_size", self.sub_block_size, 1, MAX_BLOCK_SIZE)
        check_number("temperature", self.temperature, 0, 100)
        check_int("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_int("seed", self.seed, -(2**63), 2**63 - 1)
        if not isinstance(self.ignore_eos, bool | None):
            raise InvalidInput("ignore_eos", f"must be true or false, not {self.ignore_eos!r}")
        for name, choices in (("algorithm", ALGORITHMS), ("fallback", FALLBACKS)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, choose(name, value, choices))
        for text in self._freeze_list("stop", str):
            if not 0 < len(text) <= MAX_STOP_LENGTH:
                raise InvalidInput("stop", f"each must have 1 to {MAX_STOP_LENGTH} characters")
        for token in self._freeze_list("stop_ids", int):
            check_int("stop_ids", token, 0)

    def _freeze_list(self, name: str, kind: type[T]) -> tuple[T, ...]:
        """Takes one value, a list or a tuple, and keeps a tuple."""
        value = getattr(self, name)
        if value is None:
            return ()
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(values) > MAX_STOPS or not all(isinstance(item, kind) for item in values):
            raise InvalidInput(name, f"must be a list of at most {MAX_STOPS} of {kind.__name__}")
        object.__setattr__(self, name, values)
        return values

    def over(self, defaults: "Decoding") -> "Decoding":
        """These settings, with `defaults` wherever one is not set."""
        given = {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None
        }
        return replace(defaults, **given)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """One model on one device. What is left as None comes from the checkpoint or the machine."""

    model: str | PathLike[str]  # a folder, a hub id or "starter"
    revision: str | None = None
    adapter: str | PathLike[str] | None = None  # a PEFT LoRA folder or hub id, merged at load
    device: str = "auto"  # "cpu", "cuda" or "cuda:N"
    dtype: str = "auto"  # bfloat16 on a GPU, float32 on a CPU
    weight_dtype: str = "auto"  # "fp8" quantises the experts and dense MLPs at load
    kv_dtype: str = "auto"
    block_size: int | None = None
    context_length: int | None = None
    decoding: Decoding = field(default_factory=Decoding)  # overrides the family's defaults
    cache: CacheConfig = field(default_factory=CacheConfig)
    max_running_requests: int | None = None
    max_pass_tokens: int | None = None  # prompt tokens encoded in one pass
    memory_fraction: float = 0.9  # of the GPU's memory, for weights, activations and the pool
    kernels: str = "auto"  # tuned on a GPU in bfloat16, else reference
    attention: str = "auto"
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | PathLike) or not str(self.model):
            raise InvalidInput("model", "must be a folder, a hub id or 'starter'")
        kind, _, index = str(self.device).partition(":")
        if self.device not in ("auto", "cpu", "cuda") and not (kind == "cuda" and index.isdigit()):
            raise InvalidInput("device", f"must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        for name, choices in (
            ("dtype", DTYPES),
            ("weight_dtype", QUANTIZATIONS),
            ("kv_dtype", QUANTIZATIONS),
            ("kernels", KERNELS),
            ("attention", ATTENTIONS),
        ):
            object.__setattr__(self, name, choose(name, getattr(self, name), choices))
        check_int("block_size", self.block_size, 1, MAX_BLOCK_SIZE)
        check_int("context_length", self.context_length, 2)
        check_int("max_running_requests", self.max_running_requests, 1, 4096)
        check_int("max_pass_tokens", self.max_pass_tokens, 1)
        check_number("memory_fraction", self.memory_fraction, 0.01, 1)
