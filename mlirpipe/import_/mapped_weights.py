"""Loads a transformers model so that its weights take no memory but while they are read.

transformers maps safetensors, and copies only what it converts. Each such copy is moved to a file
with no name as soon as it is made.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import core_model_loading

from mlirpipe.import_.graph.identity import is_plain, release_pages
from mlirpipe.records.folder import cache_folder
from mlirpipe.runtime.files.mapping import map_to_fill
from mlirpipe.runtime.files.pages import mapping_at, releasable, release

_LEAST_BYTES = 1 << 20
"""A smaller copy is not worth a file."""


def load_mapped(from_pretrained: Callable[[], Any]) -> Any:
    materialize = getattr(core_model_loading, "_materialize_copy", None)

    def converted(stored: Any, device: Any = None, dtype: Any = None) -> torch.Tensor:
        assert materialize is not None
        source = _tracked(materialize(stored, None, None))
        tensor = materialize(source, device, dtype)
        if tensor.dtype == source.dtype:
            return tensor
        release_pages(source)
        return _in_a_file(tensor)

    # Pages may be released only while no other thread can write to them.
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(core_model_loading, "_materialize_copy", converted, create=True),
    ):
        model = from_pretrained()
    for weight in model.parameters():
        if type(weight) is torch.nn.Parameter and not mapping_at(_tracked(weight).data_ptr()):
            weight.data = _in_a_file(weight.data)
    return model


def _tracked(tensor: torch.Tensor) -> torch.Tensor:
    """Makes the tensor's pages `releasable` if they are those of a safetensors file."""
    if not _is_dense(tensor):
        return tensor
    address = tensor.data_ptr()
    if (mapping := mapping_at(address)) is None:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, _, _, _, inode, *_ = line.split()
            start, end = (int(number, 16) for number in addresses.split(b"-"))
            if start <= address < end and int(inode):
                mapping = releasable(start, end)
    tensor.untyped_storage()._mlirpipe_pages = mapping  # The storage keeps the file mapped.
    return tensor


def _in_a_file(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in a mapped file, or with no room for one the tensor itself."""
    if _is_dense(tensor) and tensor.nbytes >= _LEAST_BYTES:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as file:
                memory = map_to_fill(file, tensor.nbytes)
            copy = torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)
            release(memory)
            return copy
    return tensor


def _is_dense(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_cpu and tensor.is_contiguous() and tensor.numel() > 0
