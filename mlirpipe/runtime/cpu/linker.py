"""Compiles the native interpreter, and links it and the kernels into this process."""

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import ModuleType
from typing import Any

import llvmlite.binding as llvm

from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu.architectures import Architecture, host_architecture
from mlirpipe.runtime.cpu.native import (
    arenas,
    arguments,
    checksum,
    interpreter,
    plans,
    pool,
    python_calls,
    python_host,
    tensors,
    workers,
)
from mlirpipe.runtime.cpu.native.language import Translation, array
from mlirpipe.runtime.program.plan import CPU_ENTRY, Step
from mlirpipe.runtime.symbols.naming import copy_for, is_requested

CORE = (interpreter, tensors, arguments, plans, workers, arenas, pool)
"""The native modules that every host needs."""
_EXPORTED = ("find", "call", "repeat", "barrier", "free_arenas")
_METH_FASTCALL, _TP_CALL, _BASE_TYPE = 0x80, 50, 1 << 10
"""Of Python's C API."""
_NAME_TEXT = ctypes.create_string_buffer(b"mlirpipe.native")
_NAME = ctypes.addressof(_NAME_TEXT)


def object_code(text: str, level: int, architecture: Architecture | None = None) -> bytes:
    """Of LLVM IR, for any CPU of an architecture, by default the host's. `level` is as for `-O`."""
    machine = (architecture or host_architecture()).target_machine(level=level)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


class Linker:
    """`linker()` gives the only one."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # JITLink keeps an object in one block. The older linker maps code and constants apart,
        # and aborts if they land more than 2 GB from each other.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._numbers = itertools.count()
        self._kernels = weakref.WeakValueDictionary[Hashable, llvm.ResourceTracker]()
        # Optimising saves a call 0.2 us and takes 0.15 s, which only counts where torch is absent.
        level = int(sys.modules.get("torch") is not None)
        self._core = self.compile((*CORE, python_host, python_calls), _EXPORTED, level)
        self._summing = self.compile([checksum], ["checksum"], level=1)
        # A built-in function and class, since ctypes or a `def` costs as much as a small call.
        method = array([_NAME, self._core["mlirpipe_find"], _METH_FASTCALL, 0])
        slots = array([_TP_CALL, self._core["mlirpipe_call"], 0, 0])
        spec = array([_NAME, 0, _BASE_TYPE, ctypes.addressof(slots)])
        self._definitions = method, slots, spec
        self.find = _python("PyCFunction_NewEx", method, None, None)
        self.callable_class = _python("PyType_FromSpec", spec)
        word = ctypes.c_uint64
        self.checksum = ctypes.CFUNCTYPE(word, word, word)(self._summing["mlirpipe_checksum"])
        self.repeat = ctypes.PYFUNCTYPE(word, word, word, word)(self._core["mlirpipe_repeat"])
        self._free_arenas = ctypes.CFUNCTYPE(word, word)(self._core["mlirpipe_free_arenas"])
        self._arena_use: Callable[[], object] = lambda: None

    def load(self, code: bytes, step: Step | None = None) -> llvm.ResourceTracker:
        """Link a kernel's object file. It stays in the process for as long as the result lives."""
        with forks.native_state:
            if (kernel := self._kernels.get(key := (code, step and copy_for(step)))) is None:
                barrier = self._core["mlirpipe_barrier"]
                kernel = self._link(code, [CPU_ENTRY], step, GOMP_barrier=barrier)
                self._kernels[key] = kernel
            return kernel

    def arena_use(self) -> object:
        """The idle arenas are freed once nothing holds what this returns."""
        with forks.native_state:
            if (token := self._arena_use()) is None:
                self._arena_use = weakref.ref(token := set[None]())
                weakref.finalize(token, self._free_arenas, 2**63 - 1).atexit = False
            return token

    def compile(self, modules: Iterable[ModuleType], names: Iterable[str], level: int) -> Any:
        """Native modules as a library, in which each of `names` has the prefix `mlirpipe_`."""
        exported = {name: f"mlirpipe_{name}" for name in names}
        code = object_code(str(Translation(modules, exported, host_architecture())), level)
        return self._link(code, list(exported.values()))

    def _link(
        self, code: bytes, names: Sequence[str], step: Step | None = None, **imported: int
    ) -> llvm.ResourceTracker:
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name, address in imported.items():
            builder.import_symbol(name, address)
        for name in names:
            builder.export_symbol(name)
        library = builder.add_current_process().link(self._jit, f"mlirpipe{next(self._numbers)}")
        if is_requested():
            from mlirpipe.runtime.symbols.announcing import announce  # Spared in a usual start.

            announce(code, step, library, names[0])
        return library


def _python(name: str, *pointers: Any) -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * len(pointers))
    return signature((name, ctypes.pythonapi))(*pointers)


@functools.cache
def _the_linker() -> Linker:
    made = Linker()
    # Never freed: at exit, daemon threads and the pool's may still be inside its code.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    return made


def linker() -> Linker:
    # Unlocked, two threads could each make one.
    with forks.native_state:
        return _the_linker()
