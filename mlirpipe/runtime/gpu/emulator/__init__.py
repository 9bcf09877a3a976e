"""Runs PTX on the CPU, with checks and counts. It imports no MLIR.

The threads of many blocks run in lockstep, an instruction at a time. A register is a numpy array
indexed by `[block, thread]`, and a mask says which threads are active. Read in this order:

| Module | Job |
|---|---|
| `ptx` | parses PTX into basic blocks of instructions |
| `threads` | registers and the mask |
| `machine`, `control` | run a launch: its memory and arguments; branches and turns |
| `arithmetic`, `floats`, `warp`, `transfers` | what each instruction does |
| `barriers`, `ordering` | what orders threads, and the clocks that record it |
| `memory`, `shared`, `races` | the address spaces, and the checks on every access |
| `bulk`, `warpgroup` | Hopper's copy engine and `wgmma` |
| `counts` | sectors, bank conflicts and instructions |
| `estimate` | a time from those counts |
| `driver` | stands behind the CUDA launcher in place of a GPU |
"""

from mlirpipe.runtime.gpu.emulator.counts import Counts
from mlirpipe.runtime.gpu.emulator.driver import EmulatedDriver
from mlirpipe.runtime.gpu.emulator.ptx import Fault

__all__ = ["Counts", "EmulatedDriver", "Fault"]
