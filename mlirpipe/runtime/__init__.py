"""Runs, saves and loads compiled programs. Nothing here imports MLIR.

Read in this order:

| Module | Its job |
|---|---|
| `program` | what the compiler hands over, as plain data |
| `cpu` | a program's native entry: its instructions, and the interpreter that runs them |
| `calls` | find the program for a call from Python, and run it |
| `loop` | a generator's loop: its cache, steps, sampling and stopping |
| `torch` | torch's tensors and ops. Only this and `gpu` import torch |
| `gpu` | runs a plan on a GPU, or in the emulator |
| `symbols` | scopes and lines for perf, gdb and Nsight |
| `files` | saved programs |
| `library` | a program as a library for C |
| `forks` | keeps threads and locks sound across `fork` |
"""

import platform

if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
    raise ImportError(
        "mlirpipe runs only on Linux, on x86-64 or AArch64, "
        f"and this is {platform.system()} on {platform.machine()}"
    )
