"""Saves the programs of a compiled model, and reads them back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mlirpipe import __version__
from mlirpipe.errors import InputError
from mlirpipe.runtime.archive import Path, read_archive, write_archive
from mlirpipe.runtime.encoding import Decoder, Encoder
from mlirpipe.runtime.program import Program


@dataclass(frozen=True)
class Saved:
    name: str
    target: str
    programs: Sequence[Program]
    """One for each set of shapes. The first is that of the example inputs."""


def write_saved(path: Path, saved: Saved) -> None:
    encoder = Encoder()
    contents = {
        "written_by": f"mlirpipe {__version__}",
        "name": saved.name,
        "target": saved.target,
        "device": str(_home_device(saved.programs[0])),
        "programs": encoder.encode(list(saved.programs)),
    }
    write_archive(path, contents, encoder.blocks)


def read_saved(path: Path, emulate: bool) -> Saved:
    """A GPU program takes tensors on the current GPU, wherever it was compiled, unless emulated."""
    contents, blocks = read_archive(path)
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
