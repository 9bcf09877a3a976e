"""The CPU's schedules.

Read in this order:

| Module | Its job |
|---|---|
| `default` | picks a strategy by a kernel's structure |
| `tiles` | the register tile of any tensor |
| `rows` | softmax, norms and attention, by rows |
| `matmul_schedule` | matmuls and convolutions: packing, splits of K, and blocks |
| `matmul`, `word_matmul` | their register tiles, for floats and for narrow weights |
"""
