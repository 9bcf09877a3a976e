"""A transformers model's files, in a folder or on the Hugging Face hub.

torch and transformers are imported only when the model is loaded.
"""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlirpipe.errors import InputError
from mlirpipe.import_.failures import cause_of
from mlirpipe.import_.graph.hashing import hash_blocks
from mlirpipe.runtime.files.mapping import map_whole

_CONFIG = "config.json"
_NEVER_READ = (".mlp", ".gguf", ".onnx", ".h5", ".msgpack", ".ot", ".pt", ".pth", ".md", ".log")
"""Other formats, the state of a trainer and notes, which often lie beside a checkpoint."""
_LIBRARIES = ("transformers", "tokenizers", "safetensors")


class Checkpoint:
    """`name` is `hf:NAME`, where NAME may be a folder too, or the path of a folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if find_spec("transformers") is None:
            raise InputError("hf: models need transformers: install mlirpipe's extra `hf`")
        self.name = os.fspath(name).removeprefix("hf:")
        self.folder = Path(self.name).expanduser().absolute()
        self._revision: str | None = None
        if not self.folder.is_dir():
            if self.name == os.fspath(name):
                raise InputError(f"there is no folder {name}; name a model on the hub as hf:NAME")
            self.folder = _download_config(self.name).parent
            self._revision = self.folder.name
        elif not any(self.folder.glob(f"*{_CONFIG}")):
            raise InputError(f"{self.name} is not a transformers model: it has no {_CONFIG}")

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return json.loads((self.folder / _CONFIG).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the {_CONFIG} of {self.name}: {error}") from error

    @property
    def nbytes(self) -> int:
        """Of the files that are here already."""
        return sum(file.stat().st_size for file in self._files())

    def pretrained(self, kind: str, **keywords: Any) -> Any:
        """What `from_pretrained` of this class of transformers gives, such as `AutoTokenizer`."""
        load = getattr(import_module("transformers"), kind).from_pretrained
        if self._revision:
            return load(self.name, revision=self._revision, **keywords)
        return load(str(self.folder), **keywords)

    def load(self, kind: str = "AutoModel", dtype: Any = None, **keywords: Any) -> Any:
        """The model in `eval()` mode, by default in the checkpoint's own dtype.

        Its weights are mapped from files, and the compiler leaves none resident that it has read.
        """
        from mlirpipe.import_.mapped_weights import load_mapped

        return load_mapped(lambda: self.pretrained(kind, dtype=dtype or "auto", **keywords)).eval()

    def contents(self) -> dict[str, str] | None:
        """By name, the hash of each file that loading may read. None if that cannot be told."""
        if (self.folder / "adapter_config.json").exists():  # Its base model is elsewhere.
            return None
        try:
            return {str(path.relative_to(self.folder)): _hash(path) for path in self._files()}
        except (OSError, ValueError):
            return None

    def can_become(self, before: dict[str, str], after: dict[str, str]) -> bool:
        """Whether these `contents` are of one checkpoint. Loading downloads files of the hub."""
        return before.items() <= after.items() if self._revision else before == after

    @staticmethod
    def libraries() -> list[Any]:
        """Where those that read a checkpoint are installed."""
        return [(spec := find_spec(name)) and spec.origin for name in _LIBRARIES]

    @staticmethod
    def code() -> Iterable[str]:
        """The files of those libraries that have been imported, which define the model."""
        modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in _LIBRARIES]
        files = (vars(module).get("__file__") or "" for module in filter(None, modules))
        return sorted({file for file in files if file.endswith(".py")})

    def _files(self) -> list[Path]:
        files = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        if weights := self.config.get("transformers_weights"):
            files.append(self.folder / weights)
        for index in [file for file in files if file.name.endswith(".index.json")]:
            with suppress(KeyError):
                shards = json.loads(index.read_bytes())["weight_map"].values()
                files += [self.folder / shard for shard in set(shards)]
        return sorted({file for file in files if file.suffix not in _NEVER_READ and file.is_file()})


def _download_config(name: str) -> Path:
    """It lies in the folder of the latest revision, or with no network of the last one seen."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, _CONFIG))
    except Exception as error:  # Its HTTP client has classes of its own.
        raise InputError(
            f"{name} is not a folder, and the hub did not give its {_CONFIG}: {cause_of(error)}"
        ) from error


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return ""
        return hash_blocks([map_whole(file)])[0]
