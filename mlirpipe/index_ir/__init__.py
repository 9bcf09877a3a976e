"""The index IR: a Python view of linalg on tensors, in which a tensor is an expression of indices.

Passes read a function into this form, rewrite it, and write linalg back. A reshape, slice,
transpose or pad is only index arithmetic here, which is what lets fusion see through it.
docs/index-ir.md introduces it. Read in this order:

    index                  integer arithmetic on loop variables, which simplifies itself
    expr, scalar           the expression for one element; building and rewriting it
    tensor                 tensors, calls and the graph
    reader, tensor_ops     from linalg
    writer, emitter        back to linalg, and to scalar or vector ops
    functions, function_writer, signatures    reading and writing whole functions; their marks
    contraction, attention, structure    what a tensor or a kernel computes
    axes, views            changes that keep every value
    evaluate               the values, computed by torch
"""
