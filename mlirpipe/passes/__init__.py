"""The target-independent passes.

Read in this order:

| Module | Its job |
|---|---|
| `quantize`, `quantizing` | round layers' operands to the precisions that were asked for |
| `name_sizes`, `fuse` | give each size a symbol, and fuse ops into their readers |
| `fold_batch_norm`, `fold_constants` | set apart what depends on weights alone |
| `choose_layouts` | the order of each tensor's dims in memory |
| `outline_kernels`, `merge_kernels` | a function for each distinct kernel |
| `flops` | counts of arithmetic and of memory traffic |
| `forming` | the rewrites and analyses that those passes call |
| `buffers` | the part of lowering that targets share |
| `patterns`, `locations`, `diagnostics` | for the authors of passes |
"""
