"""Links kernels, and runs tables of them on the thread pool that torch has loaded."""

import ctypes
import functools
import itertools
import weakref

import llvmlite.binding as llvm
import torch  # noqa: F401 - loads the libgomp that kernels link with

from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu_workers import IMPORTS, team_module
from mlirpipe.runtime.plan import CPU_ENTRY


class Team:
    """The process's linker, and the loop that runs kernels. `team()` gives the only one."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # JITLink keeps an object in one block. The older linker maps code and constants apart,
        # and aborts if they land more than 2 GB from each other.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        library = forks.openmp()
        assert library is not None
        self._openmp = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in IMPORTS}
        self._numbers = itertools.count()
        self._kernels = weakref.WeakValueDictionary[bytes, llvm.ResourceTracker]()
        self._loop = self._link(llvm.JITLibraryBuilder().add_ir(team_module()), "run_job")
        self._run_job = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint)(
            self._loop["run_job"]
        )

    def load(self, code: bytes) -> llvm.ResourceTracker:
        """Link a kernel's object file. It stays in the process for as long as the result lives."""
        with forks.native_state:
            kernel = self._kernels.get(code)
            if kernel is None:
                builder = llvm.JITLibraryBuilder().add_object_img(code)
                kernel = self._kernels[code] = self._link(builder, CPU_ENTRY)
            return kernel

    def run(self, job_address: int, threads: int) -> None:
        """Run a job, with the GIL released."""
        if threads > 1:
            forks.avoid_dead_pool()
        self._run_job(job_address, threads)

    def _link(self, builder: llvm.JITLibraryBuilder, symbol: str) -> llvm.ResourceTracker:
        for name, address in self._openmp.items():
            builder.import_symbol(name, address)
        builder.add_current_process().export_symbol(symbol)
        return builder.link(self._jit, f"mlirpipe{next(self._numbers)}")


_the_team = functools.cache(Team)


def team() -> Team:
    # Unlocked, two threads could each make one, and the loser's code would be freed as it ran.
    with forks.native_state:
        return _the_team()
