"""Opens a model: finds its files, reads them as data, and applies the operator's settings."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from inference.config import EngineConfig
from inference.errors import CheckpointError, InvalidInput
from inference.models.adapter import CONFIG_FILE as ADAPTER_FILE
from inference.models.adapter import Adapter, open_adapter, read_adapter
from inference.models.algorithms import complete_settings
from inference.models.families import FAMILIES
from inference.models.files import JsonFile
from inference.models.fingerprint import fingerprint
from inference.models.hf_config import describe
from inference.models.identity import (
    Choice,
    choose_block_size,
    choose_family,
    code_files,
    explain_decoding,
)
from inference.models.locate import locate
from inference.models.location import Location, Progress
from inference.models.sharding import shard_spec
from inference.models.spec import ModelSpec
from inference.models.tokenizer_files import load_tokenizer, tokenizer_files
from inference.models.weight_files import INDEX_FILE, weight_files
from inference.text.tokenizer import Tokenizer

CONFIG_FILE = "config.json"

STARTER = "starter"
STARTER_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTER_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
STARTER_ADAPTER = Path(__file__).parents[1] / "starter"


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tokenizer: Tokenizer | None
    folder: Path
    weight_files: tuple[Path, ...] = ()  # none when opened without weights
    adapter: Adapter | None = None
    choices: tuple[Choice, ...] = ()  # its family, block size and default decoding, and why
    draft_adapter: Adapter | None = None

    def fingerprint(self) -> str:
        """Returns a hash of the weights, the adapter and the network's config."""
        return fingerprint(self.spec, self.weight_files, self.adapter)


def open_checkpoint(
    config: EngineConfig, *, weights: bool = True, progress: Progress | None = None
) -> Checkpoint:
    """Opens a model. With `weights=False`, it fetches only the config and tokenizer files."""
    if config.model != STARTER:
        location = locate(config.model, config.revision, CONFIG_FILE, _small_files)
        return _open(location, None, config, weights, progress)
    config = replace(config, adapter=config.adapter or STARTER_ADAPTER)
    try:
        if folder := os.environ.get("MASKFALL_STARTER_BASE"):
            location = locate(Path(folder), None, CONFIG_FILE, _small_files)
        else:
            revision = config.revision or STARTER_REVISION
            location = locate(STARTER_BASE, revision, CONFIG_FILE, _small_files)
        family = Choice("family", STARTER, "it was asked for by name")
        return _open(location, family, config, weights, progress)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. The starter reads {STARTER_BASE} from the hub, "
            "or from the folder that MASKFALL_STARTER_BASE names"
        ) from error


def _small_files(offered: Collection[str]) -> list[str]:
    wanted = ("generation_config.json", INDEX_FILE, *tokenizer_files(offered), *code_files())
    drafts = (f"{f.draft_folder}/{ADAPTER_FILE}" for f in FAMILIES.values() if f.draft_folder)
    return [file for file in (*wanted, *drafts) if file in offered]


def _open(
    location: Location,
    chosen: Choice | None,
    config: EngineConfig,
    weights: bool,
    progress: Progress | None,
) -> Checkpoint:
    # Every check that needs no weights comes before they are downloaded.
    settings = JsonFile.read(location.folder / CONFIG_FILE)
    chosen = chosen or choose_family(settings, location, config.decoding)
    family = chosen.value
    settings.require({"model_type": (FAMILIES[family].model_type,)})
    tokenizer = load_tokenizer(location.folder, FAMILIES[family].template_defaults)
    block = choose_block_size(family, settings, location.names, config.block_size)
    spec = configure(describe(family, int(block.value), settings, tokenizer), config)
    choices = (chosen, block, explain_decoding(family, spec.defaults, config.decoding))
    draft, folder = None, FAMILIES[family].draft_folder
    if folder and (location.folder / folder / ADAPTER_FILE).exists():
        draft = read_adapter(location.folder / folder)
    if not weights:
        return Checkpoint(spec, tokenizer, location.folder, choices=choices, draft_adapter=draft)
    adapter = open_adapter(config.adapter, progress) if config.adapter else None
    files = weight_files(location)
    location.fetch([*files, f"{folder}/{draft.file.name}"] if draft else files, progress)
    paths = tuple(location.folder / file for file in files)
    return Checkpoint(spec, tokenizer, location.folder, paths, adapter, choices, draft)


def configure(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """Applies the operator's settings to a checkpoint's spec. Raises InvalidInput."""
    if config.context_length and config.context_length > spec.context_length:
        raise InvalidInput(
            "context_length",
            f"{config.context_length} exceeds the {spec.context_length} that the model supports",
        )
    shard_spec(spec, config.tensor_parallel)
    if config.deterministic and spec.token_causal:
        reason = f"is not offered for {spec.family}, some of whose sums depend on the batch"
        raise InvalidInput("deterministic", reason)
    if config.attention == "flashinfer" and spec.token_causal:
        raise InvalidInput("attention", f"FlashInfer cannot run {spec.family}; use auto or triton")
    block_size = config.block_size or spec.block_size
    if (pool := spec.routing and spec.routing.pool) and block_size % pool.tokens:
        reason = f"must be a multiple of {pool.tokens}, the tokens that this model routes together"
        raise InvalidInput("block_size", reason)
    return replace(
        spec,
        block_size=block_size,
        context_length=config.context_length or spec.context_length,
        defaults=complete_settings(spec, config.decoding),
    )
