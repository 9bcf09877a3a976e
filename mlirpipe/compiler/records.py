"""Forms and builds kernels as the tuning database says."""

import hashlib
import re
import warnings
from collections.abc import Sequence

import torch
from torch_mlir import ir

import mlirpipe
from mlirpipe.compiler.building import BuiltKernel, KernelBuilder, KernelSource
from mlirpipe.errors import CompileError, InputError
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.records.database import Database, DatabasePath, Key, TuningRecord
from mlirpipe.records.ranges import split_key

GRAPH = "graph"
"""The name of a record for a whole module. Its choices are the rewrites to skip."""
_WEIGHT_NAME = re.compile(r'mlirpipe\.name = "(?:[^"\\]|\\.)*"')


def key_of(source: KernelSource, builder: KernelBuilder) -> Key:
    target = builder.target
    threads = torch.get_num_threads() if target.name == "cpu" else 0
    return Key(source.key, target.name, target.hardware, threads, _schedule_of(source, builder))


def _schedule_of(source: KernelSource, builder: KernelBuilder) -> str:
    """The schedule's text for a key, less the option that only an attached GPU turns on."""
    return str(builder.scheduling_of(source)).replace(" cublas=large", "")


def script_of(built: BuiltKernel) -> str:
    return "\n".join(built.scripts)


def recorded_kernels(
    sources: Sequence[KernelSource], builder: KernelBuilder, path: DatabasePath
) -> dict[str, BuiltKernel]:
    """By key, those of `sources` for which a record applies and differs from the default.

    Records for a range of sizes are there too, under their own keys, the newest first.
    """
    records = sorted(_read(path, builder), key=lambda record: -record.adopted)
    keys = {record.key.kernel: split_key(record.key.kernel)[0] for record in records}
    built = {}
    for source in sources:
        for key in (key for key, plain in keys.items() if source.key in (key, plain)):
            wanted = key_of(source, builder)._replace(kernel=key)
            record = _most_trusted(records, wanted, builder.target.is_estimated)
            if record and record.choices and (kernel := _replay(record, source, builder)):
                built[key] = kernel
    return built


def graph_key(module: ir.Module, forming: Pipeline, builder: KernelBuilder) -> Key:
    """The key of a module's skipped rewrites. One affects its neighbours, so all is hashed."""
    text = _WEIGHT_NAME.sub("", module.operation.get_asm(assume_verified=True))
    digest = hashlib.sha256(f"{mlirpipe.__version__} {forming} {text}".encode()).hexdigest()
    return key_of(KernelSource(GRAPH, digest, ""), builder)


def recorded_skips(key: Key, path: DatabasePath) -> frozenset[str]:
    """The rewrites that tuning found a loss."""
    try:
        records = Database(path).records(name=GRAPH)
    except InputError:
        return frozenset()  # `recorded_kernels` says what is wrong with the file.
    record = _most_trusted(records, key, False)
    return frozenset(record.choices if record else ())


def _read(path: DatabasePath, builder: KernelBuilder) -> list[TuningRecord]:
    database = Database(path)
    if not database.path.exists():
        if path is not None:
            _warn(f"there is no tuning database '{path}', so kernels keep their default schedules")
        return []
    try:
        return database.records(target=builder.target.name)
    except InputError as error:
        if path is not None:
            raise
        _warn(f"{error}; kernels keep their default schedules")
        return []


def _most_trusted(
    records: Sequence[TuningRecord], key: Key, is_estimated: bool
) -> TuningRecord | None:
    """Measured records beat estimates. With no GPU attached, those of any GPU will do."""
    usable = [
        record
        for record in records
        if (record.key.kernel, record.key.threads) == (key.kernel, key.threads)
        and (record.key.schedule == key.schedule or record.name == GRAPH)
        and (record.key.hardware == key.hardware or is_estimated or not record.measured)
    ]
    return max(usable, key=lambda record: (record.measured, record.adopted), default=None)


def _replay(
    record: TuningRecord, source: KernelSource, builder: KernelBuilder
) -> BuiltKernel | None:
    try:
        built = builder.start_cached(source, record.choices)()
    except CompileError as error:
        cause = str(getattr(error, "message", error)).partition("\n")[0]
    else:
        # Only that very script was checked and timed.
        if script_of(built) == record.script:
            return built
        if built.code.library and not record.measured:
            return None  # An estimate cannot show that a kernel beats cuBLAS.
        cause = "its schedule has changed"
    _warn(f"the tuning record of {source.name} no longer applies, so it is skipped: {cause}")
    return None


def _warn(message: str) -> None:
    warnings.warn(f"mlirpipe: {message}", stacklevel=2)
