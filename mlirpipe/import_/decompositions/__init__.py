"""Our decomposition table: ATen ops written in terms of primitives and simpler ops.

An op that is not here is tried with PyTorch's own decomposition, unless `REFUSALS` names it.
"""

from mlirpipe.import_.decompositions import (  # noqa: F401 - importing fills the table
    attention,
    contractions,
    cuda_only,
    experts,
    indexing,
    norms,
    pointwise,
    pooling,
    quantizing,
    reductions,
    resizing,
    sorting,
    training,
    views,
)
from mlirpipe.import_.decompositions.table import BY_NAME, DECOMPOSITIONS, REFUSALS

__all__ = ["BY_NAME", "DECOMPOSITIONS", "REFUSALS"]
