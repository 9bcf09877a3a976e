"""The GPU target: schedules, and lowering to NVVM and PTX.

Read in this order:

| Module | Its job |
|---|---|
| `target`, `architecture` | the pipeline, and the GPU that it is for |
| `work`, `schedules`, `tilings` | pick a mapping by a kernel's structure |
| `defaults`, `ranges` | the tiles for a shape, and for ranges of run-time sizes |
| `steps` | the transform ops of the default schedules, a step each |
| `launches`, `updates`, `cublas` | kernels that are not tiled in steps |
| `mapping`, `hopper`, `tensor_maps` | what each thread then does |
| `lowering` | from a scheduled kernel to PTX |
"""
