"""The CPU's schedules.

Read in this order:

| Module | Its job |
|---|---|
| `default` | picks a strategy by a kernel's structure |
| `tiles` | the register tile of any tensor |
| `rows` | softmax, norms and attention, by rows |
| `matmul`, `matmul_schedule`, `narrow` | matmuls and convolutions |
"""
