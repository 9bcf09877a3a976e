"""Where mlirpipe keeps what it has learnt on this machine."""

import os
from pathlib import Path

import platformdirs

NOWHERE = Path(os.devnull) / "mlirpipe"
"""A folder that holds nothing and cannot be made."""


def cache_folder() -> Path:
    """`NOWHERE` for a user with no home, or with one that they may not enter."""
    try:
        folder = os.environ.get("MLIRPIPE_CACHE_DIR") or platformdirs.user_cache_dir("mlirpipe")
    except (RuntimeError, KeyError):
        return NOWHERE
    folder = os.path.expanduser(folder)
    is_shut = any(
        os.path.isdir(each) and not os.access(each, os.X_OK)
        for each in (Path(folder), *Path(folder).parents)
    )
    return NOWHERE if is_shut or folder.startswith("~") else Path(folder)
