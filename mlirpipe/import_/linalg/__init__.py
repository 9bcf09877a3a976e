"""Writes a subgraph as linalg.

Read in this order:

| Module | Its job |
|---|---|
| `primitives` | the few ops that reach MLIR |
| `steps`, `subgraph` | a set of ops as a list of primitives |
| `edges`, `repeats` | the layers that repeat in that list, and where to cut them out |
| `module_builder` | the list as one module |
| `linalg_ops`, `element_types` | the primitives that are built here, and their dtypes |
| `bodies` | the custom ops whose body is MLIR |
| `size_arguments` | a subgraph's symbols as arguments of its function |
"""
