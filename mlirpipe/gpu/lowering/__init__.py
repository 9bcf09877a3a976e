"""From a scheduled kernel to PTX.

Read in this order:

| Module | Its job |
|---|---|
| `passes` | the passes, in order |
| `host_work`, `parallel_loops`, `block_work`, `launch_buffers` | map what a schedule left |
| `miscompiles` | finds transforms that went wrong in silence |
| `nvvm`, `codegen` | NVVM, LLVM IR and PTX |
"""
