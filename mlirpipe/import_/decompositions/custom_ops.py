"""Ops whose body is MLIR: each result is one primitive."""

import functools
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from mlirpipe.import_.decompositions.table import DECOMPOSITIONS
from mlirpipe.import_.linalg.bodies import BODIES, Body, BodyResult
from mlirpipe.import_.linalg.primitives import emit, full, require


def register_body(op: OpOverload, body: Body) -> Body | None:
    """Returns the body that an op of this name had before, which is forgotten."""
    earlier = None
    for old in [old for old, its in BODIES.items() if its.name == body.name]:
        earlier = BODIES.pop(old)
        del DECOMPOSITIONS[old]
    BODIES[op], DECOMPOSITIONS[op] = body, functools.partial(_results, body)
    return earlier


def _results(body: Body, *args: Any) -> Tensor | tuple[Tensor, ...]:
    sizes = body.bind(args)
    for size in sizes:
        require(size > 0, "it has a size of zero")
    pairs = zip(body.arguments, args, strict=True)
    tensors = [full([], arg, port.dtype) if port.is_number else arg for port, arg in pairs]
    shapes = body.result_shapes(args, sizes)
    results = tuple(
        emit(BodyResult(body, n), tensors, sizes, shape=shapes[n], dtype=port.dtype, computes=True)
        for n, port in enumerate(body.results)
    )
    return results[0] if len(results) == 1 else results
