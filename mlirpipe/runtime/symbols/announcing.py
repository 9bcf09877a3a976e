"""Tells gdb and perf the functions and lines of code that was linked into this process."""

import ctypes
import functools
import mmap
import os
import struct
import tempfile
import time

import llvmlite.binding as llvm

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.plan import Step
from mlirpipe.runtime.symbols import elf, objects
from mlirpipe.runtime.symbols.dwarf import Function
from mlirpipe.runtime.symbols.naming import Naming
from mlirpipe.runtime.symbols.objects import Named

_JITDUMP_MAGIC, _CODE_LOAD, _DEBUG_INFO = 0x4A695444, 0, 2


def announce(code: bytes, step: Step | None, library: llvm.ResourceTracker, exported: str) -> None:
    """`library` is `code`, linked, and `exported` one of its symbols. Only kernels have a step."""
    named = objects.named(code, Naming([step])) if step else objects.as_it_is(code)
    # Never freed: perf would go on giving these names to whatever code took its place.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    offset = next(each.value for each in named.file.symbols if each.name == exported.encode())
    start = library[exported] - offset
    _gdb().add_object_file(llvm.ObjectFileRef.from_data(elf.debug_file(named.file, start)))
    try:
        for function in named.functions:
            _perf_files(os.getpid(), named.file.machine).add(named, function, start)
    except OSError as error:
        raise InputError(f"MLIRPIPE_DEBUG_INFO cannot write the files for perf: {error}") from error


@functools.cache
def _gdb() -> llvm.ExecutionEngine:
    """llvmlite tells gdb of each file that MCJIT is given, and of none that JITLink links."""
    machine = llvm.Target.from_default_triple().create_target_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


class _PerfFiles:
    """The map has names. The dump also has code and lines, for `perf inject --jit`."""

    def __init__(self, pid: int, machine: int) -> None:
        # perf looks only in /tmp. A map that is there is from an earlier process of this number.
        flags = os.O_CREAT | os.O_TRUNC | os.O_APPEND | os.O_RDWR | os.O_NOFOLLOW
        self._map = os.open(f"/tmp/perf-{pid}.map", flags, 0o600)
        # `perf inject` writes a file for each function beside the dump.
        folder = tempfile.mkdtemp(prefix=f"mlirpipe-perf-{pid}-")
        self._dump, self._pid = os.open(f"{folder}/jit-{pid}.dump", flags, 0o600), pid
        self._count = 0
        fields = _JITDUMP_MAGIC, 1, 40, machine, 0, pid, time.monotonic_ns(), 0
        os.write(self._dump, struct.pack("<6IQQ", *fields))
        # `perf record` learns of the dump from its being mapped as code.
        self._mark = mmap.mmap(self._dump, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)

    def add(self, named: Named, function: Function, start: int) -> None:
        name, address, size = os.fsencode(function.name), start + function.offset, function.size
        os.write(self._map, b"%x %x %s\n" % (address, size, name))
        end = function.offset + size
        if rows := [row for row in named.rows if function.offset <= row.offset < end]:
            rows.append(rows[-1]._replace(offset=end))  # perf ends the table at its last row.
            entries = b"".join(
                struct.pack("<QII", start + offset, line, 0) + os.fsencode(file) + b"\0"
                for offset, file, line in rows
            )
            self._record(_DEBUG_INFO, struct.pack("<QQ", address, len(rows)) + entries)
        self._count += 1
        fields = struct.pack("<II4Q", self._pid, self._pid, address, address, size, self._count)
        self._record(_CODE_LOAD, fields + name + b"\0" + ctypes.string_at(address, size))

    def _record(self, kind: int, body: bytes) -> None:
        os.write(self._dump, struct.pack("<IIQ", kind, 16 + len(body), time.monotonic_ns()) + body)


_perf_files = functools.cache(_PerfFiles)
