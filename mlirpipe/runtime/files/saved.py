"""Saves the programs of a compiled model, and reads them back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from mlirpipe import __version__
from mlirpipe.errors import InputError
from mlirpipe.runtime.calls.adapter import NeedsTorch
from mlirpipe.runtime.cpu.architectures import Architecture, architecture_with, require_features
from mlirpipe.runtime.files.archive import Path, read_archive, write_archive
from mlirpipe.runtime.files.encoding import Decoder, Encoder
from mlirpipe.runtime.files.mapping import MappedFile
from mlirpipe.runtime.files.memory import aligned_copy
from mlirpipe.runtime.program.generator import GeneratorSpec
from mlirpipe.runtime.program.program import Program, Stored

Programs = Sequence[Program]
"""Each serves one set of shapes, or all that meet its guards. The first serves the examples."""


@dataclass(frozen=True)
class Saved:
    name: str
    target: str
    levels: Sequence[Programs]
    """The same programs for each level of CPU. They share their state."""
    file: MappedFile | None = None
    generator: GeneratorSpec | None = None

    @property
    def architecture(self) -> Architecture:
        return architecture_with(features_of(self.levels[0]))

    @property
    def programs(self) -> Programs:
        """Of the highest level that this machine runs."""
        *higher, lowest = sorted(self.levels, key=lambda level: -len(features_of(level)))
        for level in higher:
            try:
                require_features(features_of(level))
            except InputError:
                continue
            return level
        require_features(features_of(lowest))
        return lowest


def features_of(programs: Programs) -> list[str]:
    of_plans = [name for each in programs for plan in each.plans for name in plan.features]
    return list(dict.fromkeys(of_plans + [name for each in programs for name in each.features]))


def write_saved(path: Path, saved: Saved) -> None:
    write_archive(path, *_encode(saved))


def read_saved(path: Path, emulate: bool) -> Saved:
    """A GPU program takes tensors on the current GPU, wherever it was compiled, unless emulated."""
    contents, blocks, file = read_archive(path)
    saved = replace(_decode(contents, blocks, emulate, path), file=file)
    fewest = min(map(features_of, saved.levels), key=len)
    require_features(fewest, str(path))
    return saved


def to_plain_data(saved: Saved) -> tuple[Any, list[bytes]]:
    """For `pickle`. No tensors: multiprocessing would move their memory while kernels use it."""
    contents, blocks = _encode(saved)
    return contents, [block.tobytes() for block in blocks]


def from_plain_data(contents: Any, data: Sequence[bytes], emulate: bool) -> Saved:
    return _decode(contents, list(map(aligned_copy, data)), emulate, contents["name"])


def to_stored(saved: Saved, emulate: bool = False) -> Saved:
    """With each tensor as `Stored`, and those that share memory in one block."""
    return _decode(*_encode(saved), emulate, saved.name)


def _encode(saved: Saved) -> tuple[Any, list[np.ndarray]]:
    encoder = Encoder()
    devices = [spec.device for spec in saved.levels[0][0].inputs if spec]
    contents = {
        "written_by": f"mlirpipe {__version__}",
        "name": saved.name,
        "target": saved.target,
        "architecture": saved.architecture.name,
        "device": next((device for device in devices if device.startswith("cuda")), "cpu"),
        "levels": encoder.encode(list(map(list, saved.levels))),
    }
    if saved.generator:
        contents["generator"] = encoder.encode(saved.generator)
    return contents, encoder.blocks


def _decode(contents: Any, blocks: Sequence[np.ndarray], emulate: bool, path: Path) -> Saved:
    target = contents["target"]
    if target == "cpu" and emulate:
        raise InputError(f"{path} was built for the CPU, and only GPU programs can be emulated")
    if target != "cpu" and not find_spec("torch"):
        raise NeedsTorch(f"its target {target}")
    device, home = "cpu" if target == "cpu" or emulate else _gpu(path, target), contents["device"]
    decoder = Decoder(blocks, {home: device, home.partition(":")[0]: device})
    levels = decoder.decode(contents.get("levels") or [contents["programs"]])
    copy_state([program for level in levels for program in level])
    return Saved(
        contents["name"], target, levels, generator=decoder.decode(contents.get("generator"))
    )


def _gpu(path: Path, target: str) -> str:
    from mlirpipe.runtime.torch.adapter import current_gpu

    if (device := current_gpu()) is None:
        raise InputError(
            f"{path} was built for {target}, and torch finds no CUDA GPU on this machine: "
            "emulate=True (--emulate) runs it on the CPU"
        )
    return device


def copy_state(programs: Programs) -> None:
    """Out of the file's pages, which are only read."""
    written = (program.constants[n] for program in programs for n in program.state)
    blocks = {id(each.memory): each.memory for each in written if isinstance(each, Stored)}
    copies = {key: aligned_copy(block) for key, block in blocks.items()}
    for program in programs:
        for register, value in program.constants.items():
            if isinstance(value, Stored) and id(value.memory) in copies:
                program.constants[register] = Stored(value.layout, copies[id(value.memory)])
