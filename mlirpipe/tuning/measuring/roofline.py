"""What a kernel's structure says before any timing: its bounds, and its likeness to others."""

import math
from collections import Counter
from dataclasses import dataclass

from mlirpipe.compiler.building import parsed
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.cpu import winograd
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, structure
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import Guard, find, outer_reductions
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.schedule.target import Peaks

_WINOGRAD_SAVING = 4
"""F(4, 3) needs a quarter of a convolution's products."""
_FLOP_MARGIN = 1.5
"""A clock may run faster than it did when the peak was measured."""
_BYTE_MARGIN = 4
"""The first cache is faster than the one whose bandwidth is known."""


@dataclass(frozen=True)
class Roofline:
    seconds: float | None
    """What the machine's peaks allow inside the model. None if the flops are unknown."""
    floor_seconds: float
    """A time below this is a fault of the kernel or the clock."""
    features: dict[str, float]


def roofline_of(use: KernelUse, peaks: Peaks, cold: frozenset[int], model_bytes: int) -> Roofline:
    """`cold` are the arguments that come from main memory, unless the whole model fits in cache."""
    features = {"bytes": math.log2(use.bytes)}
    graph = _graph(use)
    if use.flops is None or not graph or not (stages := structure.stages(graph)):
        return Roofline(None, 0.0, features)
    read = _bytes_read(graph)
    moved = sum(read) + sum(result.nbytes for result in graph.results)
    from_memory = sum(read[position] for position in cold) if model_bytes > peaks.cache_bytes else 0
    products = [_products(stage, peaks) for stage in stages]
    other_flops = max(0, use.flops - sum(flops for flops, _ in products))
    product_seconds = sum(seconds for _, seconds in products)
    cache_seconds = moved / peaks.cache_bytes_per_second
    seconds = max(
        product_seconds + other_flops / peaks.flops_per_second,
        from_memory / peaks.bytes_per_second,
        cache_seconds,
    )
    floor = max(product_seconds / _FLOP_MARGIN, cache_seconds / _BYTE_MARGIN)
    features |= {"flops": math.log2(use.flops + 1), "from memory": from_memory / moved}
    return Roofline(seconds, floor, features | _shape_features(stages))


def _graph(use: KernelUse) -> Graph | None:
    with parsed(use.source.text) as module:
        (kernel,) = functions.kernels(module)
        return None if attrs.OPAQUE in kernel.attributes else functions.read_function(kernel)


def _bytes_read(graph: Graph) -> list[int]:
    """Of each argument. A gather or a slice reads only a part."""
    elements: Counter[Tensor] = Counter()
    for tensor in graph.computed():
        for load in tensor.loads:
            elements[load.tensor] += structure.extent(list(load.axes))
    return [min(elements[each], each.size) * BYTES[each.dtype] for each in graph.arguments]


def _products(stage: Computed, peaks: Peaks) -> tuple[int, float]:
    """The flops of its sums of products, and the least time that any algorithm takes for them."""
    total, seconds = 0, 0.0
    for reduction in outer_reductions([stage.body]):
        if not (pair := structure.factors(reduction)):
            continue
        flops = 2 * structure.extent([*reduction.axes, *reduction.over])
        is_narrow = all(BYTES[load.dtype] <= 2 for load in pair)
        rate = peaks.half_flops_per_second if is_narrow else peaks.flops_per_second
        # A causal mask spares half of the products.
        saving = _WINOGRAD_SAVING if winograd.match(stage) else 2 if find(stage.body, Guard) else 1
        total, seconds = total + flops, seconds + flops / saving / rate
    return total, seconds


def _shape_features(stages: list[Computed]) -> dict[str, float]:
    result = stages[-1]
    sizes = {"stages": len(stages), "element bytes": BYTES[result.dtype], "size": result.size}
    sizes |= dict(zip(("last dim", "next dim"), reversed(result.shape), strict=False))
    if contraction := next(filter(None, map(structure.contraction_of, stages)), None):
        sizes |= {
            "rows": structure.extent(contraction.rows),
            "columns": structure.extent(contraction.columns),
            "depth": contraction.depth,
        }
    logarithms = {name: math.log2(size) for name, size in sizes.items()}
    return {f"is {structure.kind_of(stages)}": 1.0} | logarithms
