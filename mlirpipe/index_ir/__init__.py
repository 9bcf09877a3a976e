"""A Python view of linalg on tensors: each tensor is an expression of its indices.

Passes read a function into this form, rewrite it, and write linalg back. A reshape, slice,
transpose or pad is only index arithmetic here, which is what lets fusion see through it.
"""
