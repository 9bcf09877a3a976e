"""The transform op `mlirpipe.map_attention_gradient`, and its default schedule."""

import contextlib
import itertools

from torch_mlir import ir

from mlirpipe.gpu import tilings
from mlirpipe.gpu.hopper import attention_gradient as hopper
from mlirpipe.gpu.hopper.attention import SIDES, STAGES
from mlirpipe.gpu.hopper.tiles import SPAN
from mlirpipe.gpu.launches import Host, expected
from mlirpipe.gpu.mapping.attention_gradient import BlockedGradient, GradientWork
from mlirpipe.gpu.tilings import AttentionChoice
from mlirpipe.index_ir.index import extent
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.schedule.choices import InfeasibleError
from mlirpipe.schedule.schedule import Schedule
from mlirpipe.schedule.transform_ops import transform_op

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


def leave_to_warpgroups(schedule: Schedule, work: GradientWork, spec: GpuSpec) -> bool:
    """Whether Hopper's own mapping was chosen, and so applied."""
    if not (spec.has_wgmma and hopper.suits(work)):
        return False
    sides = work.row.extent, extent(work.terms), extent(work.value.outer)
    if not schedule.knob("wgmma", (0, 1), min(map(tilings.usual, sides)) >= SPAN):
        return False
    default = hopper.WarpgroupGradient.default(work, spec)
    options = {
        "rows": schedule.knob("wgmma.rows", SIDES, default.rows),
        "stages": schedule.knob("wgmma.stages", STAGES, default.stages),
    }
    fits = hopper.WarpgroupGradient(work, **options).shared_bytes <= spec.block_shared_bytes
    schedule.require(fits, f"tiles that fit in {spec.arch}'s shared memory")
    schedule.apply("attention_gradient_by_warpgroups", schedule.function, **options)
    return True


def blocked(work: GradientWork, choice: AttentionChoice) -> BlockedGradient:
    mapping = BlockedGradient(work, tilings.attention_tiling(work.value.dtype, choice))
    tilings.require_attention_registers(mapping.tiling, len(work.held), mapping.columns)
    return mapping


def default_choice(work: GradientWork, spec: GpuSpec) -> AttentionChoice | None:
    """The largest tile that fits."""
    sides = (
        [side for side in _DEFAULT_SIDES if side in tilings.sides_for(size)]
        for size in (work.row.extent, extent(work.terms))
    )
    for rows, terms in itertools.product(*sides):
        choice = AttentionChoice(rows, terms, tilings.attention_threads(work.value.dtype, rows), 2)
        with contextlib.suppress(InfeasibleError):
            if blocked(work, choice).shared_bytes <= spec.block_shared_bytes:
                return choice
    return None
