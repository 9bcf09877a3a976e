"""Finishes a schedule that left linalg ops, which would otherwise become scalar loops."""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import linalg

from mlirpipe.cpu.machines.machine import NATIVE, Machine, machine_named
from mlirpipe.cpu.ops.vectorize.tile import Tile
from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.matmul import Matmul
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.mlir.context import run_upstream, walk
from mlirpipe.mlir.diagnostics import warning
from mlirpipe.passes.buffers.bufferize import copy_with_linalg
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.schedule.choices import Record, recording
from mlirpipe.schedule.schedule import Schedule, schedule_kernel
from mlirpipe.schedule.target import target_of


@register_pass("mlirpipe-cpu-vectorize-rest", anchor="builtin.module")
@dataclass(frozen=True)
class VectorizeRest:
    """Tile and vectorise the linalg ops that a schedule left in a kernel, inside its loops.

    It works on buffers, in kernels marked `mlirpipe.scheduled`. An op outside all loops is shared
    among threads. One that cannot be vectorised gets a warning, and becomes scalar loops.
    """

    def run(self, module: ir.OpView) -> None:
        machine = machine_named(target_of(module) or NATIVE)
        for kernel in functions.kernels(module):
            if attrs.SCHEDULED in kernel.attributes and _work_left(kernel):
                # Peeling gives ragged tiles of K a static size. CSE exposes copies onto themselves.
                run_upstream(
                    kernel, "scf-for-loop-peeling{skip-partial=false}", "cse", "canonicalize"
                )
                copy_with_linalg(kernel)
                with recording(Record({})):
                    schedule_kernel(kernel, Graph([], []), lambda s: _schedule_rest(s, machine))


def _work_left(kernel: ir.Operation) -> list[ir.Operation]:
    ops = walk(kernel)
    return [
        op
        for op in ops
        if op.name == "memref.copy" or (op.name.startswith("linalg.") and op.regions)
    ]


def _schedule_rest(s: Schedule, machine: Machine) -> None:
    for number, op in enumerate(_work_left(s.payload)):
        try:
            tensor = Tile(op).computed
        except UnreadableError as reason:
            warning(op, f"{op.name} is left as scalar loops: {reason}")
            continue
        tensor.name = f"rest{number}"
        op.attributes[attrs.STAGE] = ir.StringAttr.get(tensor.name)
        tile = _register_tile(s, tensor, machine)
        written = list(linalg.get_indexing_maps(op))[-1].value
        sizes = [0] * written.n_dims
        for expr, size in zip(written.results, tile.along(tensor.axes), strict=True):
            if isinstance(expr, ir.AffineDimExpr):
                sizes[expr.position] = size
        handle = s.stage(tensor.name)
        if op.parent == s.payload and any(sizes):
            handle, _ = s.tile_parallel(handle, sizes)
        else:
            # A matmul's columns go outermost, so that their panel stays in cache while rows pass.
            is_matmul = Matmul.of(tensor, machine) is not None
            handle = s.tile(handle, sizes, list(range(len(sizes)))[::-1] if is_matmul else None)
        s.vectorize(handle, tile.lanes, **tile.options)


def _register_tile(s: Schedule, tensor: Computed, machine: Machine) -> tiles.RegisterTile:
    product = not tiles.runs_along_reduction(tensor, machine) and Matmul.of(tensor, machine)
    if product:
        return product.choose_tile(s, product.choose_vectors(s), {})
    return tiles.plain_tile(s, tensor, machine, {})
