"""Builds kernels as the tuning database says."""

import warnings
from collections.abc import Sequence

import torch

from mlirpipe.compiler.building import BuiltKernel, KernelBuilder, KernelSource
from mlirpipe.errors import CompileError, InputError
from mlirpipe.records.database import Database, DatabasePath, Key, TuningRecord


def key_of(source: KernelSource, builder: KernelBuilder) -> Key:
    target = builder.target
    threads = torch.get_num_threads() if target.name == "cpu" else 0
    return Key(source.key, target.name, target.hardware, threads, _schedule_of(builder))


def _schedule_of(builder: KernelBuilder) -> str:
    """The same with and without a GPU attached, which changes only a default among the choices."""
    return str(builder.scheduling).replace(" cublas=large", "")


def script_of(built: BuiltKernel) -> str:
    return "\n".join(built.scripts)


def recorded_kernels(
    sources: Sequence[KernelSource], builder: KernelBuilder, path: DatabasePath
) -> dict[str, BuiltKernel]:
    """By key, those of `sources` for which a record applies and differs from the default."""
    records = _read(path, builder)
    built = {}
    for source in sources:
        record = _most_trusted(records, key_of(source, builder), builder.target.is_estimated)
        if record and record.choices and (kernel := _replay(record, source, builder)):
            built[source.key] = kernel
    return built


def _read(path: DatabasePath, builder: KernelBuilder) -> list[TuningRecord]:
    database = Database(path)
    if not database.path.exists():
        if path is not None:
            _warn(f"there is no tuning database '{path}', so kernels keep their default schedules")
        return []
    try:
        return database.records(target=builder.target.name, schedule=_schedule_of(builder))
    except InputError as error:
        if path is not None:
            raise
        _warn(f"{error}; kernels keep their default schedules")
        return []


def _most_trusted(
    records: Sequence[TuningRecord], key: Key, is_estimated: bool
) -> TuningRecord | None:
    """A measurement before an estimate. With no GPU here, any GPU of the architecture counts."""
    usable = [
        record
        for record in records
        if (record.key.kernel, record.key.threads) == (key.kernel, key.threads)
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
