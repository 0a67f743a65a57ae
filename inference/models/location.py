"""Where a checkpoint's files are: a folder, or a hub repository fetched into the hub's cache."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Protocol

from inference.errors import CheckpointError
from inference.results import LoadProgress

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

Progress = Callable[[LoadProgress], None]
# Given the names of the files on offer, picks the small ones to fetch at once.
Chooser = Callable[[Collection[str]], Sequence[str]]


class Location(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    def fetch(self, files: Sequence[str], progress: Progress | None) -> None:
        """Puts into the folder those of `files` that exist."""


@dataclass(frozen=True)
class Folder:
    folder: Path

    @property
    def name(self) -> str:
        # A snapshot in the hub's cache is named by its commit, two levels below the model's name.
        in_cache = self.folder.parent.name == "snapshots"
        return self.folder.parents[1].name if in_cache else self.folder.name

    def fetch(self, files: Sequence[str], progress: Progress | None) -> None:
        pass


def locate(
    where: str | PathLike[str], revision: str | None, config_file: str, choose: Chooser
) -> Location:
    """A location whose folder holds `config_file` and the small files that `choose` picks."""
    # Links are not resolved: a folder's name, as the operator knows it, decides some defaults.
    path = Path(os.path.abspath(os.path.expanduser(where)))  # noqa: PTH100, PTH111
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        if revision:
            raise CheckpointError(f"{where} is a folder, and only a hub id can have a revision")
        if not os.path.lexists(path / config_file):
            raise CheckpointError(f"{where} has no {config_file}; name the folder that holds it")
        return Folder(path)
    if isinstance(where, str) and HUB_ID.fullmatch(where):
        # Imported here because it takes a while, and folders do without it.
        from inference.models.hub import HubRepository

        return HubRepository(where, revision, config_file, choose)
    raise CheckpointError(f"{str(where)!r} is neither a folder nor a hub id of the form owner/name")
