"""Finds the IR that some of upstream's transforms leave when they go wrong without a word."""

from torch_mlir import ir

from mlirpipe.gpu.lowering.parallel_loops import constant_of, largest_tile
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.runtime.gpu.specs import WARP_SIZE


def refuse_miscompiles(kernel: ir.Operation) -> None:
    for op in walk(kernel, *_CHECKS):
        if problem := _CHECKS[op.name](op):
            raise LocatedError(problem, origin_of(op))


def _misaligned_copy(copy: ir.Operation) -> str:
    """`create_async_groups` ignores strides, so it can make a `cp.async` of unaligned rows."""
    view = copy.opview
    count = view.dstElements.value
    for buffer in (view.src, view.dst):
        (*strides, _), offset = buffer.type.get_strides_and_offset()
        rows = (
            stride for stride, size in zip(strides, buffer.type.shape, strict=False) if size != 1
        )
        if odd := [n for n in (*rows, offset) if n > 0 and n % count]:
            return (
                f"cp.async needs aligned runs of {count} elements, but here they start at {odd[0]}"
            )
    return ""


def _dropped_elements(mask: ir.Operation) -> str:
    """`vectorize` trusts its `vector_sizes` for a ragged tile, and so can mask elements off."""
    for size, lanes in zip(mask.operands, mask.result.type.shape, strict=True):
        if (most := largest_tile(size)) > lanes:
            return f"a vector of {lanes} would drop elements of a tile of up to {most}"
    return ""


def _wrong_lanes(launch: ir.Operation) -> str:
    """`rewrite_matmul_as_mma_sync` takes a thread's `x` for its lane, even in a wider block."""
    if attrs.SCHEDULED in launch.attributes or not walk(launch, "nvgpu.mma.sync"):
        return ""
    users = (use.owner for op in walk(launch, "gpu.thread_id") for use in op.result.uses)
    maps = (str(user.attributes["map"]) for user in users if user.name == "affine.apply")
    is_lane = any("floordiv 4" in each and "mod 32" not in each for each in maps)
    if is_lane and constant_of(launch.opview.blockSizeX) != WARP_SIZE:
        return f"upstream's mma.sync needs a block of exactly {WARP_SIZE} threads along x"
    return ""


_CHECKS = {
    "nvgpu.device_async_copy": _misaligned_copy,
    "vector.create_mask": _dropped_elements,
    "gpu.launch": _wrong_lanes,
}
