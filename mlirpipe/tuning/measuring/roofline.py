"""The least time that a kernel can take, for the tuner and the profile, and its features."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from torch_mlir.dialects import linalg

from mlirpipe.compiler.building import parsed
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.cpu.ops import winograd
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, integers, structure
from mlirpipe.index_ir.contraction import contraction_of, factors
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import Guard, find, outer_reductions
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.quantized import quantized, unsigned_byte
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.mlir.context import walk
from mlirpipe.passes.flops import FLOPS, flops_of
from mlirpipe.precisions import INT8_CHANNELS, INT8_COARSE
from mlirpipe.schedule.target import Peaks
from mlirpipe.sizes import value_of

_WINOGRAD_SAVING = 4
"""F(4, 3) needs a quarter of a convolution's products."""
_FLOP_MARGIN = 1.5
"""How far a true time may beat the peak flop rate: the clock may be faster than it was."""
_BYTE_MARGIN = 4
"""How far a true time may beat the cache's bandwidth: L1 is faster than the measured cache."""


@dataclass(frozen=True)
class Roofline:
    seconds: float | None
    """What the machine's peaks allow inside the model. None if the flops are unknown."""
    floor_seconds: float
    """A time below this is a fault of the kernel or the clock."""
    features: dict[str, float]
    compute_seconds: float = 0.0
    """The least time for its arithmetic alone."""
    precision: str | None = None
    """Of its first matmul or convolution: a float type, or a kind of `quantize`."""


def limits(
    peaks: Peaks, compute_seconds: float, moved: int, cold: int, model_bytes: int
) -> dict[str, float]:
    """The least time that each resource needs, of which the longest is the roofline.

    Of the bytes that are `moved`, the `cold` ones were last used in the call before. They come from
    memory unless the whole model fits in the cache, and the others only if they do not fit.
    """
    from_memory = cold if model_bytes > peaks.cache_bytes else 0
    from_memory += moved - cold if moved - cold > peaks.cache_bytes else 0
    return {
        "compute": compute_seconds,
        "memory": from_memory / peaks.bytes_per_second,
        "cache": moved / peaks.cache_bytes_per_second,
    }


def roofline_of(
    use: KernelUse, peaks: Peaks, cold: frozenset[int], model_bytes: int, wide_rate: float = 0.0
) -> Roofline:
    """`cold` are the positions of the arguments that no earlier kernel has brought into the cache.

    `wide_rate` is the flops a second of f32 products, if tf32 takes them beyond the peak.
    """
    features = {"bytes": math.log2(use.bytes)}
    graph, reduced_flops = _read(use)
    if use.flops is None or not graph or not (stages := structure.stages(graph)):
        return Roofline(None, 0.0, features)
    read = _bytes_read(graph)
    moved = sum(read) + sum(result.nbytes for result in graph.results)
    rates = replace(peaks, flops_per_second=max(peaks.flops_per_second, wide_rate))
    products = [_products(stage, reduced_flops[stage.name], rates) for stage in stages]
    other_flops = max(0, use.flops - sum(flops for flops, _ in products))
    product_seconds = sum(seconds for _, seconds in products)
    compute_seconds = product_seconds + other_flops / peaks.flops_per_second
    least = limits(peaks, compute_seconds, moved, sum(read[n] for n in cold), model_bytes)
    floor = max(product_seconds / _FLOP_MARGIN, least["cache"] / _BYTE_MARGIN)
    from_memory = least["memory"] * peaks.bytes_per_second / moved
    features |= {"flops": math.log2(use.flops + 1), "from memory": from_memory}
    features |= _shape_features(stages)
    return Roofline(max(least.values()), floor, features, compute_seconds, _precision(stages))


def _precision(stages: list[Computed]) -> str | None:
    if not (product := next(filter(None, map(contraction_of, stages)), None)):
        return None
    if not (weights := quantized(product.rhs.element)):
        return product.rhs.dtype
    bits, _ = integers.field_for(integers.bounds(weights.code)) or (8, 0)
    if not product.lhs.is_byte:
        return f"int{bits}-weights"
    if bits == 8 and not weights.scales:
        return INT8_COARSE if unsigned_byte(product.lhs.element) else INT8_CHANNELS
    return f"int{bits}"


def _read(use: KernelUse) -> tuple[Graph | None, Counter[str | None]]:
    """The kernel's graph, and by stage the `mlirpipe.flops` of its ops that reduce."""
    reduced_flops = Counter[str | None]()
    with parsed(use.source.text) as module:
        (kernel,) = functions.kernels(module)
        if attrs.OPAQUE in kernel.attributes or not functions.try_read(kernel):
            return None, reduced_flops
        for op in walk(kernel):
            marks = [mark for mark in (attrs.PART_OF, attrs.STAGE) if mark in op.attributes]
            maps = marks and FLOPS in op.attributes and linalg.get_indexing_maps(op)
            if maps and maps[0].value.n_dims > op.results[0].type.rank:
                reduced_flops[op.attributes[marks[0]].value] += value_of(
                    flops_of(op) or 0, use.sizes
                )
        return functions.read_function(kernel, sizes=use.source.sizes), reduced_flops


def _bytes_read(graph: Graph) -> list[int]:
    """The bytes that the kernel reads of each argument. A gather or a slice reads only a part."""
    elements: Counter[Tensor] = Counter()
    for tensor in graph.computed():
        for load in tensor.loads:
            elements[load.tensor] += extent(list(load.axes))
    return [min(elements[each], each.size) * BYTES[each.dtype] for each in graph.arguments]


def _products(stage: Computed, flops: int, peaks: Peaks) -> tuple[int, float]:
    """If its reductions are all sums of products, their `flops` and the least time for them."""
    pairs = [factors(reduction) for reduction in outer_reductions([stage.body])]
    if not pairs or not all(pairs):
        return 0, 0.0
    is_narrow = all(BYTES[factor.dtype] <= 2 for pair in pairs for factor in pair or ())
    rate = peaks.half_flops_per_second if is_narrow else peaks.flops_per_second
    found = [pair for pair in pairs if pair]
    if all(any(factor.is_byte for factor in pair) for pair in found):
        # Even with no dot instruction, one multiply does two products in each lane.
        rate = peaks.half_flops_per_second * max(2, peaks.int8_speedup)
    elif all(factor.dtype == "bf16" for pair in found for factor in pair):
        rate *= peaks.bf16_speedup
    # A causal mask spares half of the products.
    saving = _WINOGRAD_SAVING if winograd.match(stage) else 2 if find(stage.body, Guard) else 1
    return flops, flops / saving / rate


def _shape_features(stages: list[Computed]) -> dict[str, float]:
    result = stages[-1]
    sizes = {"stages": len(stages), "element bytes": BYTES[result.dtype], "size": result.size}
    sizes |= dict(zip(("last dim", "next dim"), reversed(result.shape), strict=False))
    if contraction := next(filter(None, map(contraction_of, stages)), None):
        sizes |= {
            "rows": extent(contraction.rows),
            "columns": extent(contraction.columns),
            "depth": contraction.k,
        }
    logarithms = {name: math.log2(size) for name, size in sizes.items()}
    return {f"is {structure.kind_of(stages)}": 1.0} | logarithms
