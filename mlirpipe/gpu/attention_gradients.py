"""The transform op `mlirpipe.map_attention_gradient`, and its default tiles."""

import contextlib
import itertools

from torch_mlir import ir

from mlirpipe.gpu import tilings
from mlirpipe.gpu.launches import Host, expected
from mlirpipe.gpu.mapping.attention_gradient import BlockedGradient, GradientWork
from mlirpipe.gpu.tilings import AttentionChoice
from mlirpipe.index_ir.expr import Load, Position, nodes
from mlirpipe.index_ir.index import extent
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.schedule.choices import InfeasibleError
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import is_static

_DEFAULT_SIDES = (64, 32, 16)


@transform_op("map_attention_gradient", consumes=False)
def map_attention_gradient(
    kernel: ir.Operation, rows: int, terms: int, threads: int, stages: int = 2
) -> None:
    """Give each GPU block `rows` rows of a gradient of attention, to sum `terms` terms at a time.

    The rows are queries and the terms are keys, or the other way round. Tiles that a causal mask
    hides are skipped.
    """
    host = Host(kernel)
    work = expected(GradientWork.of(host.graph), "a gradient of attention")
    host.earlier, host.last = [], work.task
    host.finish([blocked(work, AttentionChoice(rows, terms, threads, stages))])


def blocked(work: GradientWork, choice: AttentionChoice) -> BlockedGradient:
    mapping = BlockedGradient(work, tilings.attention_tiling(work.value.dtype, choice))
    tilings.require_attention_registers(mapping.tiling, len(work.held), mapping.columns)
    return mapping


def _has_wide_positions(work: GradientWork) -> bool:
    """Whether each score needs a 64-bit position, for a mask or dropout. Those take registers."""
    places = (node for node in nodes([work.weight]) if isinstance(node, Load | Position))
    is_by_score = any(place.axes >= {work.row, *work.terms} for place in places)
    return is_by_score and not is_static(work.row.extent, extent(work.terms))


def default_choice(work: GradientWork, spec: GpuSpec) -> AttentionChoice | None:
    """The largest tile that fits."""
    heights, widths = (
        [side for side in _DEFAULT_SIDES if side in tilings.sides_for(size)]
        for size in (work.row.extent, extent(work.terms))
    )
    if _has_wide_positions(work):
        widths = [side for side in widths if side < _DEFAULT_SIDES[0]]
    for rows, terms in itertools.product(heights, widths):
        choice = AttentionChoice(rows, terms, tilings.attention_threads(work.value.dtype, rows), 2)
        with contextlib.suppress(InfeasibleError):
            if blocked(work, choice).shared_bytes <= spec.block_shared_bytes:
                return choice
    return None
