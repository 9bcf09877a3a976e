"""Writes a subgraph as linalg.

Read in this order:

| Module | Its job |
|---|---|
| `primitives` | the few ops that reach MLIR |
| `subgraph`, `module_builder` | a set of ops as one module |
| `linalg_ops`, `element_types` | the primitives that are built here, and their dtypes |
| `size_arguments` | a subgraph's symbols as arguments of its function |
"""
