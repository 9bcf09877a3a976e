"""Maps a kernel's work to blocks and threads, in the GPU dialect.

A `Task` is what one launch computes. A mapping says how many blocks and threads that launch has,
and emits what one thread does. K is the dim that a contraction sums over, and a run is a few
neighbouring elements that one wide instruction moves. Read in this order:

| Module | Job |
|---|---|
| `thread` | one thread's loads, stores, loops and shuffles, emitted from expressions |
| `elements` | `Task`, and the mapping that fits any task: a few elements for each thread |
| `rows` | reductions, softmax and norms: several threads share a row |
| `tiles` | operand tiles in shared memory, and the `cp.async` pipeline that fills them |
| `products` | the product of two such tiles, by FMA or on tensor cores |
| `results` | from the accumulators through the epilogue to global memory |
| `contraction` | matmul and convolution, from those three |
| `attention`, `softmax` | two products with an online softmax between them |
| `attention_gradient` | a gradient of attention, which computes its scores again |

These serve the others: `runs` finds wide accesses, `clamps` keeps padded loads wide, and
`integers` does index arithmetic in 32 bits.
"""
