"""Finds a checkpoint's programs in the cache by its files, so that a later start traces nothing.

An entry lies among the cached programs, in the encoding of a saved one. It names the cached weights
that it needs. Reading it imports neither torch nor MLIR.
"""

import contextlib
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from itertools import accumulate
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import xxhash

from mlirpipe.compiler import cache
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.checkpoint import Checkpoint
from mlirpipe.mlir.isolation import fork_quietly
from mlirpipe.records.database import Database
from mlirpipe.rounding import round_up
from mlirpipe.runtime.calls.adapter import present_adapter
from mlirpipe.runtime.cpu.architectures import host_features, is_cpu_level
from mlirpipe.runtime.files.encoding import Decoder, Encoder
from mlirpipe.runtime.files.memory import aligned_copy
from mlirpipe.runtime.files.saved import copy_state
from mlirpipe.runtime.program.plan import ALIGNMENT
from mlirpipe.runtime.program.program import Program, map_leaves

_PACKAGES = ("torch", "torchao", "numpy", "transformers", "tokenizers", "safetensors")


def compiled_once(
    checkpoint: Checkpoint,
    settings: Any,
    build: Callable[[], Any],
    *,
    target: str = "auto",
    emulate: bool = False,
    database: str | os.PathLike[str] | None = None,
    pipeline: Any = None,
    will_run: bool = True,
) -> Any:
    """What `build` returns, as a saved file would give it back. It is called only on a miss.

    `settings` is plain data with all else that the result depends on. If this process `will_run`
    the result and has no torch yet, a child compiles, and takes the compiler's memory with it.
    """
    entry = _Entry(checkpoint, build)
    # The user's passes may have been edited.
    if pipeline is None and (machine := _machine(target, emulate, database)):
        libraries = list(map(_version, _PACKAGES)), checkpoint.libraries()
        entry.key = repr([settings, target, emulate, machine, libraries, _torch_settings()])
        entry.contents = checkpoint.contents()
    found = entry.read()
    if not found and will_run and entry.contents and _can_leave_to_a_child(checkpoint):
        _in_a_child(entry.make)
        entry.contents = checkpoint.contents()
        found = entry.read()
    value, messages = found or entry.make()
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return value


@dataclass
class _Entry:
    """It holds a value, and the warnings that mlirpipe gave while that was built."""

    checkpoint: Checkpoint
    build: Callable[[], Any]
    key: str = ""
    contents: dict[str, str] | None = None
    """The checkpoint's. With None there is no entry."""

    def read(self) -> list[Any] | None:
        found = _read(f"{self.key} {self.contents}") if self.contents else None
        return _decoded(*found) if found else None

    def make(self) -> list[Any]:
        encoder, before = Encoder(), self.contents
        with _holding_warnings() as messages:
            built = [self.build(), messages]
        try:
            encoded = encoder.encode(built)
        except InputError:  # It holds something that only this process can have.
            return built
        after = before and not _has_fault(encoded) and self.checkpoint.contents()
        if before and after and self.checkpoint.can_become(before, after):
            _write(f"{self.key} {after}", encoded, encoder.blocks, self.checkpoint.code())
        return _decoded(encoded, [_own(block) for block in encoder.blocks])


@contextlib.contextmanager
def _holding_warnings() -> Iterator[list[str]]:
    """Collects those of mlirpipe instead of showing them."""
    show, messages = warnings.showwarning, []

    def hold(message: Any, *args: Any, **kwargs: Any) -> None:
        if str(message).startswith("mlirpipe"):
            messages.append(str(message))
        else:
            show(message, *args, **kwargs)

    warnings.showwarning = hold
    try:
        yield messages
    finally:
        warnings.showwarning = show


def _can_leave_to_a_child(checkpoint: Checkpoint) -> bool:
    """Another's thread could hold a lock that the child needs. Its result comes by the cache."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    is_alone = all(thread.name.startswith("mlirpipe") for thread in others)
    return is_alone and "torch" not in sys.modules and cache.can_hold(checkpoint.nbytes)


def _in_a_child(work: Callable[[], object]) -> None:
    """Raises what it has to tell the user. After any other failure, the caller does the work."""
    with tempfile.TemporaryFile() as complaint, open(os.dup(2), "wb") as terminal:

        def report() -> None:
            os.dup2(terminal.fileno(), 2)  # For the progress of a download and of the compile.
            try:
                work()
            except (CompileError, InputError) as error:
                pickle.dump((isinstance(error, InputError), str(error)), complaint)
                complaint.flush()

        child = fork_quietly(report)
        try:
            with contextlib.suppress(ChildProcessError):  # The process may ignore SIGCHLD.
                os.waitpid(child, 0)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        if complaint.seek(0, os.SEEK_END):
            complaint.seek(0)
            is_bad_input, message = pickle.load(complaint)
            raise (InputError if is_bad_input else CompileError)(message)


def _machine(target: str, emulate: bool, path: str | os.PathLike[str] | None) -> Any:
    """The hardware and its tuning records. None if the compiler has to complain of the database."""
    caches = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    facts = [llvm.get_host_cpu_name(), repr(sorted(host_features().items()))]
    facts += [file.read_text() for file in caches]
    if not (target in ("auto", "cpu") or is_cpu_level(str(target))):
        from mlirpipe.compiler.targets import resolve

        facts.append(
            (resolve(target, emulate).identity, import_module("torch").cuda.is_available())
        )
    database = Database(path)
    if not database.path.exists():
        return facts if path is None else None
    try:
        records = database.records()
    except InputError:
        return None
    return [facts, records and (records, present_adapter().thread_count())]


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _torch_settings() -> dict[str, Any]:
    """Those that differ from what a process has that has not imported torch."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    bodies = getattr(sys.modules.get("mlirpipe.import_.linalg.bodies"), "BODIES", {})
    usual = {
        "custom ops": (sorted(body.digest for body in bodies.values()), []),
        "dtype": (torch.get_default_dtype(), torch.float32),
        "device": (torch.get_default_device().type, "cpu"),
        "autocast": (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"), False),
        "deterministic": (torch.are_deterministic_algorithms_enabled(), False),
        "matmul": (torch.backends.mkldnn.matmul.fp32_precision, "none"),
        "convolution": (torch.backends.mkldnn.conv.fp32_precision, "none"),
    }
    return {name: value for name, (value, default) in usual.items() if value != default}


def _has_fault(encoded: Any) -> bool:
    """Its cause may pass, as a lack of memory does."""
    return '"compiler fault' in json.dumps(encoded)


def _read(key: str) -> tuple[Any, list[np.ndarray]] | None:
    if (stored := cache.read(key, "programs")) is None:
        return None
    entry, files = json.loads(stored), []
    if _hash_code(entry["code"]) != entry["code hash"]:
        return None
    for name, nbytes, hashed in entry["files"]:
        if (block := cache.read_weight(name, nbytes)) is None or block.hash != hashed:
            return None
        files.append(block.memory)
    return entry["value"], [files[n][start : start + size] for n, start, size in entry["blocks"]]


def _write(key: str, encoded: Any, blocks: Sequence[np.ndarray], code: Iterable[str]) -> None:
    """Packed weights are in the cache already. Small blocks share one more file."""
    groups: list[list[int]] = [[]]
    for number, block in enumerate(blocks):
        if len(block) >= cache.LEAST_WEIGHT_BYTES:
            groups.append([number])
        else:
            groups[0].append(number)
    files, places = list[tuple[str, int, str]](), dict[int, tuple[int, int, int]]()
    for group in groups:
        parts = [blocks[number] for number in group]
        *starts, end = accumulate((round_up(len(part), ALIGNMENT) for part in parts), initial=0)
        places |= {n: (len(files), at, len(blocks[n])) for n, at in zip(group, starts, strict=True)}
        if group is not groups[0] and (known := cache.entry_of(parts[0])):
            files.append((known[0], len(parts[0]), known[1]))
            continue
        name = repr([cache.Block.of(part).hash for part in parts])
        if (written := cache.write_weight(name, end, partial(_fill, parts, starts))) is None:
            return
        files.append((name, end, written.hash))
    entry = {"value": encoded, "files": files, "blocks": [places[n] for n in range(len(blocks))]}
    entry |= {"code": (code := list(code)), "code hash": _hash_code(code)}
    cache.write(key, json.dumps(entry, separators=(",", ":")).encode(), "programs")


def _fill(parts: Sequence[np.ndarray], starts: Sequence[int], memory: np.ndarray) -> None:
    memory[:] = 0
    for part, start in zip(parts, starts, strict=True):
        memory[start : start + len(part)] = part


def _hash_code(files: Iterable[str]) -> str | None:
    """A library that is installed for editing changes without its version."""
    digest = xxhash.xxh3_128()
    try:
        for file in files:
            digest.update(Path(file).read_bytes())
    except OSError:
        return None
    return digest.hexdigest()


def _own(block: np.ndarray) -> np.ndarray:
    """Aligned, as the blocks of a saved file are."""
    return aligned_copy(block) if block.ctypes.data % ALIGNMENT else block


def _decoded(encoded: Any, blocks: Sequence[np.ndarray]) -> Any:
    value, leaves = Decoder(blocks, {}).decode(encoded), list[Any]()
    map_leaves(value, leaves.append)
    copy_state([leaf for leaf in leaves if isinstance(leaf, Program)])
    return value
