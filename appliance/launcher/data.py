"""The data folder."""

import os
from pathlib import Path


def default_data_dir() -> Path:
    if chosen := os.environ.get("MASKFALL_DATA_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "maskfall"
