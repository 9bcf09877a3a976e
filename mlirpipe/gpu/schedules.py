"""The GPU's schedule: picks a mapping by a kernel's structure, and declares its knobs."""

from dataclasses import dataclass, field
from typing import Literal

from torch_mlir import ir

from mlirpipe.gpu import attention_gradients, ranges, tilings
from mlirpipe.gpu.architecture import ARCH_HELP, architecture_of, check_architecture
from mlirpipe.gpu.cublas import operands_of
from mlirpipe.gpu.defaults import AttentionDefaults, MatmulDefaults, is_large
from mlirpipe.gpu.hopper import attention, attention_gradient, matmul
from mlirpipe.gpu.launches import DEFAULT_THREADS
from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.attention import AttentionWork
from mlirpipe.gpu.mapping.attention_gradient import GradientWork
from mlirpipe.gpu.mapping.contraction import MatrixWork
from mlirpipe.gpu.mapping.elements import Task, Transposing, map_elements
from mlirpipe.gpu.mapping.products import fma_runs
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.steps.normalize import PRODUCT, RESULT
from mlirpipe.gpu.work import classify, split_around_attention, split_into_launches
from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.contraction import contractions_along_last_axis, is_constant
from mlirpipe.index_ir.index import extent
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.gpu.specs import GpuSpec, spec_of
from mlirpipe.schedule import operands as _defines_pack_and_hoist  # noqa: F401
from mlirpipe.schedule.choices import current_record, decide
from mlirpipe.schedule.schedule import Handle, Schedule, schedule_kernels
from mlirpipe.sizes import is_multiple

Cublas = Literal["never", "recorded", "tuned", "large", "always"]
CUBLAS_HELP = "when a plain matmul is left to cuBLAS"


@register_pass("mlirpipe-gpu-schedule", anchor="builtin.module")
@dataclass(frozen=True)
class GpuSchedule:
    """Map each kernel that has no schedule yet to blocks and threads, as `gpu.launch`.

    Attention, contractions and reductions along rows each have a mapping of their own. Any other
    kernel gets a thread for every few elements. A matmul is left to cuBLAS if a tuning record says
    so, unless `cublas=never`. With `tuned` the tuner tries that, and with `large` it is also the
    default for large matmuls.
    """

    arch: str = field(default="", metadata={"help": ARCH_HELP})
    tf32_matmul: bool = field(default=False, metadata={"help": "f32 matmuls on tensor cores"})
    tf32_conv: bool = field(default=False, metadata={"help": "f32 convolutions on tensor cores"})
    cublas: Cublas = field(default="recorded", metadata={"help": CUBLAS_HELP})
    is_schedule = True

    def __post_init__(self) -> None:
        check_architecture(self.arch)

    def run(self, module: ir.OpView) -> None:
        spec = spec_of(architecture_of(module, self.arch))
        schedule_kernels(module, lambda schedule: self._build(schedule, spec))

    def _build(self, schedule: Schedule, spec: GpuSpec) -> None:
        _pack_weights(schedule)
        fused = split_around_attention(schedule.graph, ranges.longest_head())
        if fused and (default := tilings.default_attention_choice(fused[1], spec)):
            return _attention(schedule, fused[1], default, spec)
        gradient = GradientWork.of(schedule.graph)
        if gradient and (default := attention_gradients.default_choice(gradient, spec)):
            return _attention_gradient(schedule, gradient, default, spec)
        ranges.offer_for_heads(schedule.graph, spec)
        may_tile = ranges.UNTILED not in current_record().choices
        match classify(split_into_launches(schedule.graph)[-1], may_tile):
            case MatrixWork() as work:
                tf32 = self.tf32_conv if work.is_windowed else self.tf32_matmul
                may_leave = self.cublas == "large" and bool(operands_of(work))
                defaults = MatmulDefaults(work, spec, tf32 and work.dtype == "f32", may_leave)
                if self.cublas != "always" or not operands_of(work):
                    ranges.offer_for_matmul(defaults, work.task)
                if _prefers_cublas(work, self.cublas):
                    schedule.apply("call_cublas", schedule.function, tf32=tf32)
                else:
                    _matrix(schedule, defaults)
            case RowWork() as work:
                _rows(schedule, work, spec)
            case Task() as task:
                _elements(schedule, task)


def _pack_weights(schedule: Schedule) -> None:
    """Lay out once, at compile time, weights that could not be fetched 16 bytes at a time."""
    result = schedule.stages[-1]
    contractions = contractions_along_last_axis(result)
    # In a result with channels first, the weights are the rows.
    are_left = not all(each.rhs.is_constant for each in contractions)
    weights = [each.lhs if are_left else each.rhs for each in contractions]
    if not weights or not all(weight.is_constant for weight in weights):
        return
    if any(weight.load.dtype not in (*dtypes.FLOATS, "i32", "i64") for weight in weights):
        return  # A copy of quantised weights would be wider than they are.
    work = MatrixWork.of(split_into_launches(schedule.graph)[-1])
    widest = runs.full_width(weights[0].dtype)
    if work is None:
        return
    sides = [side for side in (work.left, *work.rights) if is_constant(side.element)]
    if all(side.width == widest for side in sides):
        return
    if is_multiple(work.sizes[2] if are_left else result.shape[-1], 2 * sides[0].width):
        packing = {} if are_left else {"width": 0}
        name = "pack_inputs" if are_left else "pack"
        schedule.apply(name, schedule.function, stage=result.name, **packing)
        schedule.apply("hoist_constants", schedule.function)


def _prefers_cublas(work: MatrixWork, cublas: Cublas) -> bool:
    """Whether to call cuBLAS. It is no knob op, so that a record applies with or without a GPU."""
    if cublas == "recorded" and not current_record().choices.get("cublas"):
        return False
    if cublas == "never" or not operands_of(work):
        return False
    default = cublas == "large" and is_large(tilings.Shape.of(work).usual)
    return cublas == "always" or bool(decide("cublas", (0, 1), int(default)))


def _matrix(schedule: Schedule, defaults: MatmulDefaults) -> None:
    work, spec, tf32, usual = defaults.work, defaults.spec, defaults.tf32, defaults.shape.usual
    if defaults.suits_wgmma and schedule.knob("wgmma", (0, 1), defaults.wgmma_pays(usual)):
        return _hopper_matrix(schedule, work, spec)
    default, (rows, columns, _) = defaults.tilings.at(usual), work.sizes
    choice = tilings.MatrixChoice(
        schedule.knob("rows", tilings.sides_for(rows), default.rows),
        schedule.knob("columns", tilings.sides_for(columns), default.columns),
        schedule.knob("depth", tilings.k_sizes(work.dtype), default.depth),
        schedule.knob("threads", tilings.THREADS, default.threads),
        schedule.knob("stages", tilings.MATRIX_STAGES, default.stages),
        schedule.knob("splits", tilings.splits_for(work), default.splits),
    )
    mapping = tilings.tiled(work, choice, tf32)
    _require_shared(schedule, mapping.shared_bytes, spec)
    tiling, splits = mapping.tiling, mapping.splits
    split = {"splits": splits, "depth": choice.depth} if splits > 1 else {}
    schedule.apply("normalize", schedule.function, form="matmul", **split)
    leading = [1] * ((splits > 1) + (extent(work.batch) != 1))
    tile, blocks = _to_blocks(schedule, PRODUCT, [*leading, choice.rows, choice.columns])
    step = schedule.tile(tile, [0] * (len(leading) + 2) + [choice.depth])
    shape = tiling.rows, tiling.columns
    schedule.apply(
        "stage_operands",
        step,
        threads=choice.threads,
        k_major=[operand.is_k_major for operand in (work.left, *work.rights)],
        spacing=(1, 1) if tiling.tensor_cores else fma_runs(work.dtype, shape, tiling.grid),
    )
    loop = schedule.apply("multiply_tiles", step, tf32=tf32)
    loop = schedule.apply("pipeline", loop, stages=choice.stages)
    blocking = tiling.blocking(work.task, work.dtype, tiling.k)
    if blocking and blocking.cuts(mapping.steps):
        schedule.apply("sum_in_blocks", loop, steps=blocking.block, fan_in=blocking.fan_in)
    schedule.apply("store_tile", blocks, threads=choice.threads)
    if splits > 1:
        _store_flat(schedule, DEFAULT_THREADS, mapping.combining.full_width)


def _elements(schedule: Schedule, task: Task) -> None:
    threads = schedule.knob("threads", tilings.THREADS[1:], DEFAULT_THREADS)
    width = schedule.knob("width", runs.widths(task.full_width))
    if isinstance(mapping := map_elements(task, threads, width), Transposing):
        schedule.apply("normalize", schedule.function, form="whole")
        _, blocks = _to_blocks(schedule, RESULT, mapping.tile)
        schedule.apply("transpose_tile", blocks, threads=threads, width=width)
    else:
        schedule.apply("normalize", schedule.function, form="flat")
        _store_flat(schedule, threads, width)


def _store_flat(schedule: Schedule, threads: int, width: int) -> None:
    _, blocks = _to_blocks(schedule, RESULT, [threads * width])
    schedule.apply("store_tile", blocks, threads=threads, width=width)


def _to_blocks(schedule: Schedule, stage: str, sizes: list[int]) -> tuple[Handle, Handle]:
    """Tile a stage by a loop that is mapped to blocks. Returns the tile and the loop."""
    names = "xyz" if len(sizes) <= 3 else [f"linear_dim_{n}" for n in range(len(sizes))]
    mapping = [f"#gpu.block<{name}>" for name in names[len(sizes) - 1 :: -1]]
    return schedule.tile_parallel(schedule.stage(stage), sizes, mapping)


def _attention(
    schedule: Schedule, work: AttentionWork, default: tilings.AttentionChoice, spec: GpuSpec
) -> None:
    ranges.offer_for_attention(defaults := AttentionDefaults(work, spec))
    pays = defaults.wgmma_pays(defaults.shape.usual)
    if defaults.suits_wgmma and schedule.knob("wgmma", (0, 1), pays):
        return _hopper_attention(schedule, work, spec)
    choice = tilings.AttentionChoice(
        schedule.knob("rows", tilings.ATTENTION_SIDES, default.rows),
        schedule.knob("keys", tilings.ATTENTION_SIDES, default.keys),
        schedule.knob("threads", tilings.THREADS[:-1], default.threads),
        schedule.knob("stages", tilings.ATTENTION_STAGES, default.stages),
    )
    options = choice._asdict()
    del options["splits"]
    if work.longest_head:
        options["longest_head"] = work.longest_head
    if default.splits > 1 or current_record().choices.get("splits", 1) != 1:
        options["splits"] = schedule.knob("splits", tilings.SPLITS, default.splits)
    _require_shared(schedule, tilings.attention(work, choice).shared_bytes, spec)
    schedule.apply("map_attention", schedule.function, **options)


def _attention_gradient(
    schedule: Schedule, work: GradientWork, default: tilings.AttentionChoice, spec: GpuSpec
) -> None:
    suits = spec.has_wgmma and attention_gradient.suits(work)
    if suits and schedule.knob("wgmma", (0, 1), attention_gradient.pays(work)):
        return _hopper_attention_gradient(schedule, work, spec)
    options = {
        "rows": schedule.knob("rows", tilings.ATTENTION_SIDES, default.rows),
        "terms": schedule.knob("terms", tilings.ATTENTION_SIDES, default.keys),
        "threads": schedule.knob("threads", tilings.THREADS[:-1], default.threads),
        "stages": schedule.knob("stages", tilings.ATTENTION_STAGES, default.stages),
    }
    mapping = attention_gradients.blocked(work, tilings.AttentionChoice(*options.values()))
    _require_shared(schedule, mapping.shared_bytes, spec)
    schedule.apply("map_attention_gradient", schedule.function, **options)


def _hopper_attention(schedule: Schedule, work: AttentionWork, spec: GpuSpec) -> None:
    default = attention.default_choice(spec, tilings.Shape.of(work).usual)
    options = {
        "rows": schedule.knob("wgmma.rows", attention.SIDES, default.rows),
        "keys": schedule.knob("wgmma.keys", attention.SIDES, default.keys),
        "stages": schedule.knob("wgmma.stages", attention.STAGES, default.stages),
    }
    _require_shared(schedule, attention.WarpgroupAttention(work, **options).shared_bytes, spec)
    schedule.apply("attend_by_warpgroups", schedule.function, **options)


def _hopper_attention_gradient(schedule: Schedule, work: GradientWork, spec: GpuSpec) -> None:
    default = attention_gradient.WarpgroupGradient.default(work, spec)
    options = {
        "rows": schedule.knob("wgmma.rows", attention.SIDES, default.rows),
        "stages": schedule.knob("wgmma.stages", attention.STAGES, default.stages),
    }
    mapping = attention_gradient.WarpgroupGradient(work, **options)
    _require_shared(schedule, mapping.shared_bytes, spec)
    schedule.apply("attention_gradient_by_warpgroups", schedule.function, **options)


def _hopper_matrix(schedule: Schedule, work: MatrixWork, spec: GpuSpec) -> None:
    spaces = {
        "rows": matmul.HEIGHTS,
        "columns": matmul.WIDTHS,
        "depth": matmul.DEPTHS,
        "stages": matmul.STAGES,
    }
    default = matmul.default_choice(work, spec, tilings.Shape.of(work).usual)
    rows, columns, depth, stages = (
        schedule.knob(f"wgmma.{name}", spaces[name], value)
        for name, value in default._asdict().items()
    )
    _require_shared(schedule, matmul.shared_bytes(work, rows, columns, depth, stages), spec)
    schedule.apply("normalize", schedule.function, form="matmul")
    leading = [1] * (extent(work.batch) != 1)
    tile, _ = _to_blocks(schedule, PRODUCT, [*leading, rows, columns])
    step = schedule.tile(tile, [0] * (len(leading) + 2) + [depth])
    schedule.apply("multiply_by_warpgroups", step, stages=stages)


def _rows(schedule: Schedule, work: RowWork, spec: GpuSpec) -> None:
    default = tilings.default_rows(work, spec)
    useful = [lanes for lanes in (2**n for n in range(10)) if lanes < 2 * work.length]
    ranges.offer_for_rows(default, useful)
    threads = schedule.knob("threads", tilings.THREADS, default.threads)
    lanes = schedule.knob("lanes", useful, default.lanes)
    width = schedule.knob("width", runs.widths(work.full_width), default.width)
    tilings.shared_rows(work, threads, lanes, width)
    schedule.apply("normalize", schedule.function, form="rows")
    _, blocks = _to_blocks(schedule, RESULT, [threads // lanes])
    schedule.apply("reduce_rows", blocks, threads=threads, lanes=lanes, width=width)


def _require_shared(schedule: Schedule, nbytes: int, spec: GpuSpec) -> None:
    schedule.require(
        nbytes <= spec.block_shared_bytes, f"tiles that fit in {spec.arch}'s shared memory"
    )
