"""From a scheduled kernel to object code.

Read in this order:

| Module | Its job |
|---|---|
| `passes` | the steps, down to the LLVM dialect |
| `vectorize_rest`, `threads` | finish what a schedule left, and cut a kernel into phases |
| `vector_math`, `wide_math`, `float_ops`, `limits` | math functions as vector code |
| `codegen`, `helpers` | object code |
"""
