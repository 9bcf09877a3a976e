"""Lets a function's `mlirpipe.skip` turn off a rewrite for one structure, as the tuner may ask.

A rewrite is named by what it does and by the contraction that it is done to, such as
`layout of convolution 64x96x96xf32, K=72`. Layers that repeat so share a name.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.mlir.locations import Origin

EPILOGUE, LAYOUT, ATTENTION = "epilogue", "layout", "attention"

Sites = dict[str, set[Origin]]
"""By the name of a rewrite, the contractions that it would be done to."""

_sites: ContextVar[Sites | None] = ContextVar("sites", default=None)


class Skips:
    """What a pass asks before each rewrite that is usually a gain, but not always."""

    def __init__(self, function: ir.Operation) -> None:
        self.names, self._sites = _listed(function), _sites.get()

    def allows(self, rewrite: str, tensor: Computed) -> bool:
        if (not self.names and self._sites is None) or tensor.is_constant:
            return True
        if not (contraction := contraction_of(tensor)):
            return True
        kind = "convolution" if contraction.is_windowed else "matmul"
        shape = "x".join(str(size) for size in (*tensor.shape, tensor.dtype) if size != 1)
        name = f"{rewrite} of {kind} {shape}, K={contraction.k}"
        if self._sites is not None:
            self._sites.setdefault(name, set()).add(contraction.reduction.origin)
        return name not in self.names


def rewrite_of(name: str) -> str:
    return name.partition(" ")[0]


def skip(module: ir.Module, names: Iterable[str]) -> None:
    """Add `names` to the `mlirpipe.skip` of each function."""
    for function in functions.entry_points(module):
        if listed := sorted(_listed(function).union(names)):
            with module.context:
                function.attributes[attrs.SKIP] = ir.ArrayAttr.get(
                    [*map(ir.StringAttr.get, listed)]
                )


@contextmanager
def noting_sites() -> Iterator[Sites]:
    """Collects each rewrite that the passes ask about meanwhile."""
    sites: Sites = {}
    token = _sites.set(sites)
    try:
        yield sites
    finally:
        _sites.reset(token)


def _listed(function: ir.Operation) -> frozenset[str]:
    if attrs.SKIP not in function.attributes:
        return frozenset()
    names = function.attributes[attrs.SKIP]
    if not isinstance(names, ir.ArrayAttr) or not all(isinstance(n, ir.StringAttr) for n in names):
        raise CompileError(f"{attrs.SKIP} must be an array of strings, not {names}")
    return frozenset(name.value for name in names)
