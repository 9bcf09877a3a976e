"""The default CPU schedule, which picks a strategy by the structure of each kernel.

It never looks at the example's value of a run-time size. A register tile is chosen as for a long
size, and other choices as for the typical ones in `sizes`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.cpu.lowering import threads
from mlirpipe.cpu.machines.machine import CPU_HELP, NATIVE, Machine, machine_named
from mlirpipe.cpu.ops import bf16_operands, winograd, word_tables
from mlirpipe.cpu.ops.attention import gradient as _registers_its_transform_op  # noqa: F401
from mlirpipe.cpu.ops.attention import in_bf16
from mlirpipe.cpu.ops.attention.op import has_few_queries
from mlirpipe.cpu.ops.attention.work import Work
from mlirpipe.cpu.schedules import matmul, tiles
from mlirpipe.cpu.schedules.matmul import Matmul
from mlirpipe.cpu.schedules.matmul_schedule import begin_matmul
from mlirpipe.cpu.schedules.rows import by_rows
from mlirpipe.cpu.schedules.tiles import RegisterTile
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import structure
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.masks import block_side
from mlirpipe.index_ir.quantized import widens
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.rounding import ceil_div, even_piece, round_up
from mlirpipe.schedule import operands
from mlirpipe.schedule.schedule import Option, Schedule, schedule_kernels
from mlirpipe.schedule.target import set_target, target_of
from mlirpipe.sizes import is_static

_ROWS_TO_HIDE_MEMORY = 20
"""A matmul with fewer rows waits for its weights, and takes as long as one with this many."""
_TRANSFORM_COST = 24
"""The cost of moving one element through a Winograd transform, in multiply-adds of a matmul."""
_PIXELS_AT_A_TIME = 4
"""Measuring a pixel is one chain of maxima, so several are needed to keep the processor busy."""


@register_pass("mlirpipe-cpu-schedule", anchor="builtin.module")
@dataclass(frozen=True)
class CpuSchedule:
    """Tile and vectorise each kernel that has no schedule yet, for the CPU's registers and caches.

    A level is recorded in the module's `mlirpipe.target`, which later stages follow.
    """

    cpu: str = field(default=NATIVE, metadata={"help": CPU_HELP})
    is_schedule = True

    def __post_init__(self) -> None:
        machine_named(self.cpu)

    def run(self, module: ir.OpView) -> None:
        if self.cpu != NATIVE:
            set_target(module, self.cpu)
        machine = machine_named(target_of(module) or NATIVE)
        schedule_kernels(module, lambda s: cpu_schedule(s, machine))


def cpu_schedule(s: Schedule, machine: Machine) -> None:
    tensors = s.stages
    s.only_if(tensors)
    _pack_tables(s, machine)
    if machine.dots("bf16") and len(tensors) == 2 and bf16_operands.wide_padding(tensors[-1]):
        s.apply("pad_in_bf16", s.function)
    # Their sums lose denormals anyway, and rounding to bf16 is then one instruction.
    is_in_bf16 = machine.dots("bf16") and _is_a_product_in_bf16(s.stages[-1])
    has_window = s.kind in ("convolution", "pooling")
    if s.kind == "attention" and (work := Work.of(s.graph)) and s.knob("block_keys", [0, 1], 1):
        _block_attention(s, work, machine)
    elif s.kind == "attention_gradient":
        _block_attention_gradient(s, machine)
    elif len(tensors) > 1 and not has_window and structure.can_share_a_loop(tensors):
        by_rows(s, machine)
    elif size := _choose_winograd(s, machine):
        _winograd(s, machine, size)
    else:
        _directly(s, machine)
    if (s.kind.startswith("attention") or is_in_bf16) and not s.graph.is_exact:
        s.apply("flush_denormals", s.function)
    chunks = s.knob("chunks", [4, 10, 64], threads.USUAL_CHUNKS)
    s.apply("split_work", s.function, chunks=chunks)
    s.clean_up()


def _pack_tables(s: Schedule, machine: Machine) -> None:
    """In the layout that an output layer would give them, so that one which is tied shares it."""
    is_tied = attrs.TIED in s.payload.attributes
    loads = [load for tensor in s.stages for load, _ in word_tables.lookups(tensor, is_tied)]
    if not loads:
        return
    options: dict[str, Option] = {"bf16": True} if is_tied else {}
    has_squares = any(dot.matrix for dot in machine.dots("i8"))
    if has_squares and attrs.TIED_TO_FLOATS not in s.payload.attributes:
        options["pairs"] = True
    if is_tied and not machine.dots("bf16"):
        lanes = machine.vector_bytes // 4
        needed = ceil_div(max(load.tensor.shape[0] for load in loads), lanes)
        options["width"] = matmul.default_vectors(machine, needed, "bf16") * lanes
    s.apply("pack_tables", s.function, **options)
    s.apply("hoist_constants", s.function)


def _is_a_product_in_bf16(tensor: Computed) -> bool:
    found = contraction_of(tensor)
    return bool(found and found.lhs.dtype == "bf16" and widens(found.rhs.element))


def _block_attention(s: Schedule, work: Work, machine: Machine) -> None:
    lanes, accumulators = machine.vector_bytes // 4, machine.registers * 3 // 4
    options: dict[str, Option] = {"lanes": lanes, "accumulators": accumulators}
    if has_few_queries(work):
        options["chunk"] = s.knob("chunk", [64, 128, 256, 512], 128)
    else:
        count = work.rows[-1].extent
        # Three vectors of queries use registers best, but with many lanes leave too many idle.
        widths: tuple[int, ...] = (3, 2) if is_static(count) or lanes < 16 else (2,)
        # A tile that lies within one block of a block mask is skipped or shown with one test.
        rows, keys = (block_side(work.form.score, axis) for axis in (work.rows[-1], work.keys))
        widths = tuple(n for n in (*widths, 1) if rows and rows % (n * lanes) == 0)[:1] or widths
        default = min(widths, key=lambda n: round_up(tiles.planned(count), n * lanes))
        options["vectors"] = vectors = s.knob("vectors", [1, 2, 3], default)
        needed = ceil_div(tiles.planned(count), vectors * lanes)
        most = s.knob("queries_at_a_time", [48, 96, 192, 384], 192) // (vectors * lanes)
        options["tiles"] = even_piece(needed, most)
        fitting = [n for n in (16, 32, 64, 128) if keys and keys % n == 0]
        usual = fitting[-1] if fitting else 96
        options["keys"] = s.knob("keys_at_a_time", fitting or [48, 96, 192], usual)
        if (dots := machine.dots("bf16")) and in_bf16.suits(work):
            options["dot"] = dots[0].name
    s.apply("block_attention", s.function, **options)


def _block_attention_gradient(s: Schedule, machine: Machine) -> None:
    lanes, vectors = machine.vector_bytes // 4, s.knob("vectors", [1, 2, 3], 3)
    s.apply(
        "block_attention_gradient",
        s.function,
        lanes=lanes,
        accumulators=machine.registers * 3 // 4,
        vectors=vectors,
        tiles=s.knob("rows_at_a_time", [48, 96, 192, 384], 192) // (vectors * lanes),
        terms=s.knob("terms_at_a_time", [48, 96, 192], 96),
    )


def _directly(s: Schedule, machine: Machine) -> None:
    *padding, result = s.stages
    is_matmul = Matmul.of(result, machine) is not None
    finish = _begin(s, result, machine)
    for pad in padding:
        # Padding that is the same in every lane costs little more than the load that it masks.
        may_fuse = not is_matmul and all(x.address.stride(pad.axes[-1]) == 1 for x in pad.loads)
        if not (may_fuse and s.knob(f"{pad.name}.fuse", [0, 1], 1)):
            tiles.plain_tile(s, pad, machine, {}).share_among_threads(s)
    finish()


def _begin(s: Schedule, tensor: Computed, machine: Machine) -> Callable[[], None]:
    """Pack the weights of `tensor`. Call the result once its operands are scheduled."""
    if product := Matmul.of(tensor, machine):
        return begin_matmul(s, product)
    packs = matmul.wants_packing(tensor, machine)
    copies = matmul.pack(s, tensor, tiles.lanes_for(tensor, machine)) if packs else []

    def finish() -> None:
        for each in [*copies, tensor]:
            tiles.plain_tile(s, each, machine, {}).share_among_threads(s)

    return finish


def _choose_winograd(s: Schedule, machine: Machine) -> int:
    """The side of Winograd's tile of results, or 0 for the direct form."""
    conv = winograd.match(s.stages[-1])
    if conv is None or s.graph.is_exact or (conv.dtype == "bf16" and not machine.dots("bf16")):
        return 0
    channels, features = conv.channel.extent, conv.feature.extent

    def cost(size: int) -> float:
        """Larger tiles save more multiply-adds, but have more weights to stream."""
        points, rows = (size + 2) ** 2 if size else 9, conv.typical_tiles(size)
        transforms = _TRANSFORM_COST * rows * (channels + features) if size else 0
        return points * (max(rows, _ROWS_TO_HIDE_MEMORY) * channels * features + transforms)

    if conv.dtype == "bf16":  # Larger tiles would magnify its rounding too much.
        # Tile registers multiply too fast for the transforms to pay.
        return s.knob("winograd", [0, 2], 0 if machine.tile_dot("bf16") else min((0, 2), key=cost))
    return s.knob("winograd", [0, 2, 3, 4], min((0, 2, 4), key=cost))


def _winograd(s: Schedule, machine: Machine, size: int) -> None:
    tile_width = matmul.usual_vectors(machine) * machine.vector_bytes // 4
    width = s.knob("winograd.width", [16, 32, 64], max(winograd.CHANNEL_BLOCK, tile_width))
    s.apply("winograd", s.function, size=size, width=width)
    finish_products = _begin(s, operands.tensor_named(s.graph, winograd.PRODUCT), machine)

    def transform(name: str, side: int) -> None:
        tensor = operands.tensor_named(s.graph, name)
        lanes = tiles.lanes_for(tensor, machine)
        sizes = dict(zip(tensor.axes[-3:], (side, side, lanes), strict=True))
        RegisterTile(tensor, lanes, sizes, {"write_out": size + 2}).share_among_threads(s)

    magnitudes = operands.tensor_named(s.graph, winograd.MAGNITUDE)
    lanes, pixels = tiles.lanes_for(magnitudes, machine), {magnitudes.axes[-1]: _PIXELS_AT_A_TIME}
    RegisterTile(magnitudes, lanes, pixels, {"along_reduction": True}).share_among_threads(s)
    RegisterTile(operands.tensor_named(s.graph, winograd.EXCESS), 1).share_among_threads(s)
    transform(winograd.INPUT, size + 2)
    finish_products()
    *_, last_but_one, result = s.stages
    if last_but_one.name == winograd.OUTPUT:
        transform(winograd.OUTPUT, size)
        tiles.plain_tile(s, result, machine, {}).share_among_threads(s)
    else:
        transform(result.name, size)
