"""The driver: from a captured model, or a module of linalg, to a program.

Read in this order:

| Module | Its job |
|---|---|
| `variants`, `targets` | the top: a program for each graph of a model |
| `program_cache`, `fingerprint`, `cache` | programs, kernels and packed weights on disk |
| `pipeline_keys` | when a user's pipeline may be cached |
| `source_cache` | a checkpoint's programs, found there with no trace |
| `program_builder`, `subgraphs`, `subgraph_compiler` | subgraphs, strung with the other ops |
| `module`, `records`, `selecting` | one module, into distinct kernels |
| `weight_marks`, `exactness`, `bounds` | what passes need to know of the weights' values |
| `building`, `all_cores`, `kernel` | kernels, into machine code |
| `planner`, `ordering`, `arena` | a module's calls and buffers |
| `weights`, `constant_kernels` | its packed weights |
| `freezing`, `other_sides` | programs for changed weights, and for other sizes |
| `linalg`, `whole_module` | linalg as a model, and a model as linalg |
"""
