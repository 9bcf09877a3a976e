"""Runs, saves and loads compiled programs. Nothing here imports MLIR.

Read in this order:

| Module | Its job |
|---|---|
| `plan` | one compiled subgraph: kernels, their order, and where their operands live |
| `program`, `summary` | a whole model: plans with PyTorch's ops between them, and what fell back |
| `structure`, `closures`, `named` | from nested Python values to tensors and back |
| `sizes`, `binding` | sizes that vary, and reading them from a call's inputs |
| `runner`, `plan_call`, `shortcut` | run a program: in general, and for a small call that repeats |
| `masks`, `drawing` | what programs call in Python: a mask's extent, and dropout's numbers |
| `cpu`, `cpu_team`, `memory` | run a plan in one native call, on torch's threads |
| `forks` | keeps those threads and locks sound across `fork` |
| `gpu` | runs a plan on a GPU, or in the emulator |
| `stepping` | runs a plan one kernel at a time, for the profiler and for checks |
| `saved`, `encoding`, `archive`, `files` | a saved program, from its contents down to its bytes |
"""
