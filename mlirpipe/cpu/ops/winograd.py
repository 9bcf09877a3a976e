"""Rewrites a 3x3 convolution as Winograd's F(m x m, 3 x 3), which needs fewer products.

Winograd mixes the pixels of a tile and relies on them to cancel again. An infinity never does, and
a huge pixel leaves its rounding error in results whose window does not hold it. So each tile is
checked as the kernel runs, and one that fails is convolved directly.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from mlirpipe.cpu.lowering.float_ops import OGT, OLE, OLT
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.axes import merge_contiguous
from mlirpipe.index_ir.contraction import Contraction, contraction_of
from mlirpipe.index_ir.expr import Constant, Expr, Load, Reduce, outer_reductions, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.quantized import is_widened_bf16, widens
from mlirpipe.index_ir.tensor import Computed, Graph, Literal
from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.operands import panels_of
from mlirpipe.schedule.transform_ops import graph_rewrite
from mlirpipe.sizes import TYPICAL_SIDE, Size, typical

CHANNEL_BLOCK = 16
"""Transformed tensors keep a multiple of this many channels together: one cache line of f32."""
INPUT, PRODUCT, OUTPUT = "winograd.input", "winograd.product", "winograd.output"
MAGNITUDE, EXCESS = "winograd.magnitude", "winograd.excess"

_LARGEST_CONTRAST = 4.0
"""How many times larger than the sum of a window's nine pixels any pixel of its tile may be."""
_LEAST_GAIN, _MAGNIFICATION = 2.0**-20, 2.0**44
"""A pixel is weighed by at least their product. No magnitude then underflows to zero, and each
overflows long before the transforms, which can enlarge a value 40,000 times."""

# Where the polynomials are evaluated, besides infinity. Small, spread points keep the error low.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -2)}


@dataclass(frozen=True)
class Convolution:
    """A 3x3 convolution in f32 or bf16, with stride 1, constant weights and channels last.

    Pixels that are a dilation apart form a phase, which is convolved as an image of its own.
    """

    contraction: Contraction
    images: tuple[Axis, ...]
    pixels: tuple[Axis, Axis]
    window: tuple[Axis, Axis]
    channel: Axis
    feature: Axis
    dilation: int

    @property
    def dtype(self) -> str:
        """Of its operands, in which their transforms are stored too."""
        return self.contraction.lhs.dtype

    @property
    def phases(self) -> list[int]:
        return [self.dilation] * 2 if self.dilation > 1 else []

    def tiles(self, size: int) -> list[Size]:
        sides = (ceil_div(axis.extent, size * self.dilation) for axis in self.pixels)
        return [*(axis.extent for axis in self.images), *self.phases, *sides]

    def typical_tiles(self, size: int) -> int:
        """In all, or with a `size` of 0, the pixels.

        A run-time batch counts as one image, whose latency is what a choice can harm.
        """
        whole = [axis.extent for axis in (*self.images, *self.pixels)]
        *images, rows, columns = self.tiles(size) if size else whole
        return typical(math.prod(images), 1) * typical(rows * columns, TYPICAL_SIDE)

    @property
    def padded_sides(self) -> list[Size]:
        return [axis.extent + 2 * self.dilation for axis in self.pixels]

    def place(self, tile: Sequence[Index], offsets: Iterable[Index], size: int) -> list[Index]:
        """The row and column that lie `offsets` into `tile`, which is an index into `tiles`."""
        phases = tile[len(self.images) : -2] or [ix.constant(0)] * 2
        return [
            (start * size + offset) * self.dilation + phase
            for start, offset, phase in zip(tile[-2:], offsets, phases, strict=True)
        ]

    def pixel(self, tile: Sequence[Index], offsets: Iterable[Index], size: int) -> list[Index]:
        """The image, row and column of the padded input that `tile` reads at `offsets`."""
        # What a ragged tile reads beyond the image is needed only by results that are dropped.
        pairs = zip(self.place(tile, offsets, size), self.padded_sides, strict=True)
        return [*tile[: len(self.images)], *(at.clamp(0, side - 1) for at, side in pairs)]

    def input_at(self, pixel: Sequence[Index], channel: Index) -> Expr:
        """An element of the padded input. The padding is computed, so it needs no copy."""
        values = dict(zip((*self.images, *self.pixels), pixel, strict=True))
        values |= dict.fromkeys(self.window, ix.constant(0)) | {self.channel: channel}
        load = scalar.rewrite(self.contraction.lhs.load, values)
        assert isinstance(load, Load)
        return _wide(load.tensor.at(load.indices) if isinstance(load.tensor, Computed) else load)

    def stored(self, value: Expr) -> Expr:
        return value if self.dtype == "f32" else scalar.apply("arith.truncf", (value,), self.dtype)


def _wide(value: Expr) -> Expr:
    return value if value.dtype == "f32" else scalar.apply("arith.extf", (value,), "f32")


def match(result: Computed) -> Convolution | None:
    found = contraction_of(_with_channels_whole(result))
    if not found or found.batch or found.columns != result.axes[-1:] or len(found.rows) < 2:
        return None
    over, address = found.reduction.over, found.lhs.address
    if len(over) != 3 or len(outer_reductions([result.body])) > 1 or not address.is_linear:
        return None
    lhs, rhs = found.lhs, found.rhs
    # The transform of a quantised weight would be stored in f32.
    is_f32 = lhs.dtype == rhs.dtype == "f32" and not widens(rhs.element)
    if not (is_f32 or (is_widened_bf16(lhs.element) and is_widened_bf16(rhs.element))):
        return None
    if not (lhs.is_load and rhs.is_constant) or found.reduction.inits[0] is not scalar.zero("f32"):
        return None
    *images, row, column = found.rows
    strides = {axis: address.stride(axis) or 0 for axis in (*over, row, column)}
    for down, across, channel in itertools.permutations(over):
        gap = typical(strides[across]) // max(1, typical(strides[column]))
        slides = (
            tap.extent == 3 and strides[tap] == strides[pixel] * gap
            for tap, pixel in ((down, row), (across, column))
        )
        has_blocks = all(n % CHANNEL_BLOCK == 0 for n in (channel.extent, result.shape[-1]))
        if gap > 0 and all(slides) and has_blocks:
            axes = tuple(images), (row, column), (down, across), channel, result.axes[-1]
            return Convolution(found, *axes, gap)
    return None


def _with_channels_whole(result: Computed) -> Computed:
    """A group norm before the convolution leaves them split into groups."""

    def merged(reduction: Reduce) -> Expr:
        taps = [axis for axis in reduction.over if axis.extent == 3]
        regrouping = merge_contiguous(reduction.over, reduction.updates, apart=taps)
        return scalar.reindex_reduction(reduction, *regrouping)

    sums: dict[Expr, Expr] = {each: merged(each) for each in outer_reductions([result.body])}
    return Computed(result.axes, scalar.replace(result.body, sums), result.origins)


def matrices(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms (input, weight, output) of F(size, 3), by Toom and Cook's construction."""
    points = np.array(_POINTS[size], dtype=np.float64)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the Lagrange denominators to the weights leaves small integers in the input transform.
    gaps = points[:, None] - points + np.eye(len(points))
    denominators = np.append(gaps.prod(axis=1), 1.0)[:, None]
    interpolation = np.linalg.inv(evaluation(size + 2)).T * denominators
    return interpolation.round(9) + 0.0, evaluation(3) / denominators, evaluation(size).T


def _table(matrix: np.ndarray) -> Literal:
    kind = builder.tensor_type(matrix.shape, "f32")
    elements = ir.DenseElementsAttr.get(np.ascontiguousarray(matrix, np.float32), type=kind)
    return Literal(matrix.shape, "f32", elements)


def _transformed(
    table: Literal, at: tuple[Index, Index], over: tuple[Axis, Axis], element: Expr, origin: Origin
) -> Expr:
    """Element `at` of `table @ element @ table.T`, as two sums, so that a tile shares the inner."""
    for index, axis in zip(at[::-1], over[::-1], strict=True):
        term = scalar.binary("arith.mulf", table.load([index, axis.index]), element, origin)
        element = reduce("arith.addf", [axis], term, origin)
    return element


@graph_rewrite("winograd")
def use_winograd(graph: Graph, size: int, width: int = CHANNEL_BLOCK) -> None:
    """Rewrite a 3x3 convolution to compute `size` x `size` results at a time (2, 3 or 4).

    The stages become `winograd.input`, `winograd.product` (a batch of matmuls) and `result`.
    The first two keep blocks of channels together, of up to `width`. With a dilation, the stage
    `winograd.output` comes before `result`, which interleaves its phases. A convolution in
    bf16 stores its transformed operands in bf16, whose rounding a `size` above 2 magnifies.

    `winograd.magnitude` measures each pixel, and `winograd.excess` from that each tile. A tile is
    convolved directly if it has a value that is not finite or could overflow, or, from a `size` of
    3, a pixel that dwarfs one of its windows.
    """
    result = structure.stages(graph)[-1]
    conv = match(result)
    if conv is None or size not in _POINTS:
        raise CompileError(f"this kernel has no Winograd form of size {size}")
    input_table, weight_table, output_table = map(_table, matrices(size))
    origin, span, tiles = conv.contraction.reduction.origin, size + 2, conv.tiles(size)
    channels, width = (math.gcd(axis.extent, width) for axis in (conv.channel, conv.feature))
    inputs = _transformed_input(conv, size, channels, input_table)
    inputs.name = INPUT

    def weight(at: tuple[Index, ...]) -> Expr:
        element = scalar.rewrite(
            conv.contraction.rhs.element, {conv.channel: at[2], conv.feature: at[3]}
        )
        return conv.stored(_transformed(weight_table, (at[0], at[1]), conv.window, element, origin))

    weights = Computed.of([span, span, conv.channel.extent, conv.feature.extent], weight, [origin])

    def product(at: tuple[Index, ...]) -> Expr:
        tile, block, point, feature = at
        outer, inner = Axis(conv.channel.extent // channels), Axis(channels)
        a, b = ix.delinearize(point, [span, span])
        left = inputs.load([*ix.delinearize(tile, tiles), outer.index, a, b, inner.index])
        channel = outer.index * channels + inner.index
        right = weights.load([a, b, channel, block * width + feature])
        over = [axis for axis in (outer, inner) if axis.extent != 1]
        term = scalar.binary("arith.mulf", _wide(left), _wide(right), origin)
        return reduce("arith.addf", over, term, origin)

    blocks = conv.feature.extent // width
    products = Computed.of([math.prod(tiles), blocks, span * span, width], product, [origin])
    products.name = PRODUCT
    excess = _excess(conv, size, _magnitudes(conv))

    def output(at: tuple[Index, ...]) -> Expr:
        *images, row, column, feature = at
        points = (Axis(span), Axis(span))
        tile, offsets = [*images, row // size, column // size], (row % size, column % size)
        point = points[0].index * span + points[1].index
        number = ix.linearize(tile, tiles)
        element = products.load([number, feature // width, point, feature % width])
        return scalar.select(
            scalar.apply("arith.cmpf", (excess.load(tile), scalar.zero("f32")), "i1", OLE),
            _transformed(output_table, offsets, points, element, origin),
            _directly(conv, tile, offsets, size, feature),
        )

    images, pixels = ([axis.index for axis in axes] for axes in (conv.images, conv.pixels))
    if conv.phases:
        shape = [*tiles[:-2], *(count * size for count in tiles[-2:]), conv.feature.extent]
        outputs = Computed.of(shape, output, [origin])
        outputs.name = OUTPUT
        places = [at % conv.dilation for at in pixels] + [at // conv.dilation for at in pixels]
        value: Expr = outputs.load([*images, *places, conv.feature.index])
    else:
        value = output((*images, *pixels, conv.feature.index))
    result.body = scalar.replace(result.body, {outer_reductions([result.body])[0]: value})


def _transformed_input(conv: Convolution, size: int, channels: int, table: Literal) -> Computed:
    span, origin = size + 2, conv.contraction.reduction.origin

    def element(at: tuple[Index, ...]) -> Expr:
        *tile, block, a, b, channel = at
        points = (Axis(span), Axis(span))
        pixel = conv.pixel(tile, (point.index for point in points), size)
        pixel_value = conv.input_at(pixel, block * channels + channel)
        return conv.stored(_transformed(table, (a, b), points, pixel_value, origin))

    shape = [*conv.tiles(size), conv.channel.extent // channels, span, span, channels]
    return Computed.of(shape, element, [origin])


def _directly(
    conv: Convolution, tile: Sequence[Index], offsets: Sequence[Index], size: int, feature: Index
) -> Expr:
    """One result of `tile` as the plain sum over its window."""
    origin, over = conv.contraction.reduction.origin, [*conv.window, conv.channel]
    taps = (offset + tap.index for offset, tap in zip(offsets, conv.window, strict=True))
    value = conv.input_at(conv.pixel(tile, taps, size), conv.channel.index)
    packed = panels_of(conv.contraction.rhs.narrow, [], conv.feature, over, CHANNEL_BLOCK, [origin])
    weight = _wide(scalar.rewrite(packed, {conv.feature: feature}))
    return reduce("arith.addf", over, scalar.binary("arith.mulf", value, weight, origin), origin)


def _magnitudes(conv: Convolution) -> Computed:
    """For each pixel of the padded input, the magnitude of its largest channel.

    Channels may differ in their units, so each is weighed by the weights that it is multiplied by.
    """
    origin, channel = conv.contraction.reduction.origin, conv.channel
    binary = functools.partial(scalar.binary, origin=origin)

    def absolute(value: Expr) -> Expr:
        return scalar.apply("math.absf", (value,), "f32", origin=origin)

    weight = absolute(conv.contraction.rhs.element)
    gain: Expr = reduce("arith.addf", [conv.feature, *conv.window], weight, origin)
    gain = binary("arith.addf", gain, Constant(_LEAST_GAIN, "f32"))
    gain = binary("arith.mulf", gain, Constant(_MAGNIFICATION, "f32"))
    gains = Computed.over([channel], gain, [origin])

    def element(pixel: tuple[Index, ...]) -> Expr:
        value = absolute(conv.input_at(pixel, channel.index))
        weighed = binary("arith.mulf", value, gains.load([channel.index]))
        # As integers, magnitudes keep their order, with NaN last, and compare faster.
        bits = scalar.apply("arith.bitcast", (weighed,), "i32")
        return scalar.apply(
            "arith.bitcast", (reduce("arith.maxui", [channel], bits, origin),), "f32"
        )

    shape = [*(axis.extent for axis in conv.images), *conv.padded_sides]
    magnitudes = Computed.of(shape, element, [origin])
    magnitudes.name = MAGNITUDE
    return magnitudes


def _excess(conv: Convolution, size: int, magnitudes: Computed) -> Computed:
    """For each tile, by how much its largest pixel is too large. NaN if that is not finite."""
    origin = conv.contraction.reduction.origin

    def combined(name: str, values: Iterable[Expr]) -> Expr:
        return functools.reduce(functools.partial(scalar.binary, name, origin=origin), values)

    def element(tile: tuple[Index, ...]) -> Expr:
        def pixel(*offsets: int) -> Expr:
            return magnitudes.load(conv.pixel(tile, map(ix.constant, offsets), size))

        def window(row: int, column: int) -> Expr:
            lines = ([pixel(row + i, column + j) for j in range(3)] for i in range(3))
            total = combined("arith.addf", (combined("arith.addf", line) for line in lines))
            place = conv.place(tile, map(ix.constant, (row, column)), size)
            is_kept = (
                scalar.guard(at * -1 + (axis.extent - 1))
                for at, axis in zip(place, conv.pixels, strict=True)
            )
            return scalar.select(scalar.both(*is_kept), total, Constant(math.inf, "f32"))

        pixels = list(itertools.starmap(pixel, np.ndindex(size + 2, size + 2)))
        total = combined("arith.addf", pixels)
        zero_or_nan = combined("arith.subf", (total, total))
        if size == 2:  # F(2) forms each result from its own window alone.
            return zero_or_nan
        windows = itertools.starmap(window, np.ndindex(size, size))
        limit = combined("arith.mulf", (_extreme(OLT, windows), Constant(_LARGEST_CONTRAST, "f32")))
        gap = combined("arith.subf", (_extreme(OGT, pixels), limit))
        return combined("arith.addf", (gap, zero_or_nan))

    excess = Computed.of(conv.tiles(size), element, [origin])
    excess.name = EXCESS
    return excess


def _extreme(predicate: int, values: Iterable[Expr]) -> Expr:
    """The greatest or least, at one instruction for each value, since it may lose a NaN."""

    def choose(one: Expr, other: Expr) -> Expr:
        return scalar.select(scalar.apply("arith.cmpf", (one, other), "i1", predicate), one, other)

    return functools.reduce(choose, values)
