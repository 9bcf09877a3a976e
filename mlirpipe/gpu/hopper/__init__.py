"""Matmuls and attention with the instructions of `sm_90a`.

A block stays on its multiprocessor and takes one tile after another. One thread, the producer,
has the copy engine (TMA) fill a ring of slots in shared memory. Warpgroups of 128 threads, the
consumers, multiply those with `wgmma`. A matmul's tiles go down eight rows and then across, so
that neighbours share operands in the L2 cache. Read in this order:

| Module | Job |
|---|---|
| `instructions` | each instruction, as inline PTX |
| `tiles` | which operands TMA can read, and their tiles in shared memory |
| `roles` | the producer, the consumers, the ring between them, and the order of tiles |
| `products` | the product of two tiles, and its way out through the epilogue |
| `matmul`, `attention`, `attention_gradient` | the kernels |
"""
