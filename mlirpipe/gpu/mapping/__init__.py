"""Maps the stages of a kernel to blocks and threads, in the GPU dialect.

A mapping says how many blocks and threads one launch has, and emits what one thread does.
"""
