"""Saves the programs of a compiled model, and reads them back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mlirpipe import __version__
from mlirpipe.errors import InputError
from mlirpipe.runtime.archive import Path, read_archive, write_archive
from mlirpipe.runtime.encoding import Decoder, Encoder
from mlirpipe.runtime.memory import allocate
from mlirpipe.runtime.program import Program


@dataclass(frozen=True)
class Saved:
    name: str
    target: str
    programs: Sequence[Program]
    """Each serves one set of shapes, or all that meet its guards. The first serves the examples."""


def write_saved(path: Path, saved: Saved) -> None:
    write_archive(path, *_encode(saved))


def read_saved(path: Path, emulate: bool) -> Saved:
    """A GPU program takes tensors on the current GPU, wherever it was compiled, unless emulated."""
    return _decode(*read_archive(path), emulate, path)


def to_plain_data(saved: Saved) -> tuple[Any, list[bytes]]:
    """For `pickle`. No tensors: multiprocessing would move their memory while kernels use it."""
    contents, blocks = _encode(saved)
    return contents, [block.numpy().tobytes() for block in blocks]


def from_plain_data(contents: Any, data: Sequence[bytes], emulate: bool) -> Saved:
    with torch.inference_mode(False):
        blocks = [allocate(len(each)) for each in data]
    for block, each in zip(blocks, data, strict=True):
        block.numpy().data[:] = each
    return _decode(contents, blocks, emulate, contents["name"])


def _encode(saved: Saved) -> tuple[Any, list[torch.Tensor]]:
    encoder = Encoder()
    contents = {
        "written_by": f"mlirpipe {__version__}",
        "name": saved.name,
        "target": saved.target,
        "device": str(_home_device(saved.programs[0])),
        "programs": encoder.encode(list(saved.programs)),
    }
    return contents, encoder.blocks


def _decode(contents: Any, blocks: Sequence[torch.Tensor], emulate: bool, path: Path) -> Saved:
    target, device = contents["target"], torch.device("cpu")
    if target == "cpu" and emulate:
        raise InputError(f"{path} was built for the CPU, and only GPU programs can be emulated")
    if target != "cpu" and not emulate:
        if not torch.cuda.is_available():
            raise InputError(
                f"{path} was built for {target}, and torch finds no CUDA GPU on this machine: "
                "emulate=True (--emulate) runs it on the CPU"
            )
        device = torch.device("cuda", torch.cuda.current_device())
    home = torch.device(contents["device"])
    decoder = Decoder(blocks, {home: device, torch.device(home.type): device})
    # A buffer that is made in inference mode could not be updated outside it.
    with torch.inference_mode(False):
        return Saved(contents["name"], target, decoder.decode(contents["programs"]))


def _home_device(program: Program) -> torch.device:
    devices = [spec.device for spec in program.inputs if spec]
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
