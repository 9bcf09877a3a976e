"""A compiled program as plain data.

Read in this order:

| Module | Its job |
|---|---|
| `plan` | one compiled subgraph: kernels, their order, and where their operands live |
| `program`, `summary` | a whole model: plans with other ops between them, and what fell back |
| `binding` | the values of a program's symbols for some inputs |
| `structure`, `arguments`, `closures` | from nested Python values to tensors and back |
| `named` | classes and functions that are known by name |
"""
