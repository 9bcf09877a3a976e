"""The index IR: a Python view of linalg on tensors, in which a tensor is an expression of indices.

Passes read a function into this form, rewrite it, and write linalg back. A reshape, slice,
transpose or pad is only index arithmetic here, which is what lets fusion see through it.
docs/index-ir.md introduces it.

Read in this order:

| Module | Its job |
|---|---|
| `index`, `dtypes` | integer arithmetic on loop variables, which simplifies itself; element types |
| `expr`, `scalar` | the expression for one element; building and rewriting it |
| `tensor` | tensors, calls and the graph |
| `attributes`, `symbols`, `signatures`, `updates` | marks on functions, their sizes and updates |
| `functions`, `reader`, `tensor_ops`, `shapes` | from linalg |
| `repeats` | functions that stand for several layers, and their calls |
| `selection` | ops by scope, and splitting the functions that layers share |
| `function_writer`, `writer`, `named_ops` | back to linalg |
| `emitter`, `summation` | to scalar or vector ops, with long sums in blocks |
| `contraction`, `attention`, `rows`, `structure` | recognise what a tensor or a kernel computes |
| `integers`, `quantized` | ranges of integers; recognise a dequantised one |
| `axes`, `views` | changes that keep every value |
| `evaluate`, `torch_ops`, `transposing` | the values, computed by torch |
| `caching` | a quicker `cached_property` |
"""
