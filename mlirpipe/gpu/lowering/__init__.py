"""From a scheduled kernel to PTX.

Read in this order:

| Module | Its job |
|---|---|
| `passes` | the steps |
| `host_work`, `parallel_loops`, `block_work`, `launch_buffers` | finish what is left |
| `miscompiles` | finds transforms that went wrong in silence |
| `nvvm`, `codegen` | NVVM, LLVM IR and PTX |
"""
