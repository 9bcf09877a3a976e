"""Where mlirpipe keeps what it has learnt on this machine."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("MLIRPIPE_CACHE_DIR") or platformdirs.user_cache_dir("mlirpipe"))
