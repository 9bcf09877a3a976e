"""The CPU target. Read in this order:

target, machine        the pipeline, and what it knows of the processor
schedules              picks a strategy for each kernel: matmul, rows, winograd or tiles
vectorize              the transform op that turns a tile into vector code
attention              the transform op for attention over blocks of keys
lowering               the passes from there to the LLVM dialect, with threads and vector_math
codegen                object code
"""
