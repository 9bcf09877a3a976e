"""Rewrites a 3x3 convolution as Winograd's F(m x m, 3 x 3), which needs fewer products."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.axes import merge_contiguous
from mlirpipe.index_ir.contraction import Contraction, contraction_of
from mlirpipe.index_ir.expr import Expr, Load, Reduce, outer_reductions, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.quantized import widens
from mlirpipe.index_ir.tensor import Computed, Graph, Literal
from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.rounding import ceil_div
from mlirpipe.runtime.sizes import TYPICAL_SIDE, Size, typical
from mlirpipe.schedule.transform_ops import graph_rewrite

CHANNEL_BLOCK = 16
"""Transformed tensors keep a multiple of this many channels together: one cache line of f32."""
INPUT, PRODUCT, OUTPUT = "winograd.input", "winograd.product", "winograd.output"

# Where the polynomials are evaluated, besides infinity. Small, spread points keep the error low.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -2)}


@dataclass(frozen=True)
class Convolution:
    """A 3x3 convolution with stride 1, f32 weights that are constant, and channels last.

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


def match(result: Computed) -> Convolution | None:
    found = contraction_of(_with_channels_whole(result))
    if not found or found.batch or found.columns != result.axes[-1:] or len(found.rows) < 2:
        return None
    over, address = found.reduction.over, found.lhs.address
    if len(over) != 3 or len(outer_reductions([result.body])) > 1 or not address.is_linear:
        return None
    if {found.lhs.dtype, found.rhs.dtype, found.reduction.dtype} != {"f32"}:
        return None
    if widens(found.rhs.element):  # Its transform would be stored in f32.
        return None
    if not (found.lhs.is_load and found.rhs.is_constant) or found.reduction.inits[
        0
    ] is not scalar.zero("f32"):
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
    `winograd.output` comes before `result`, which interleaves its phases.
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
        return _transformed(weight_table, (at[0], at[1]), conv.window, element, origin)

    weights = Computed.of([span, span, conv.channel.extent, conv.feature.extent], weight, [origin])

    def product(at: tuple[Index, ...]) -> Expr:
        tile, block, point, feature = at
        outer, inner = Axis(conv.channel.extent // channels), Axis(channels)
        a, b = ix.delinearize(point, [span, span])
        left = inputs.load([*ix.delinearize(tile, tiles), outer.index, a, b, inner.index])
        channel = outer.index * channels + inner.index
        right = weights.load([a, b, channel, block * width + feature])
        over = [axis for axis in (outer, inner) if axis.extent != 1]
        return reduce("arith.addf", over, scalar.binary("arith.mulf", left, right, origin), origin)

    blocks = conv.feature.extent // width
    products = Computed.of([math.prod(tiles), blocks, span * span, width], product, [origin])
    products.name = PRODUCT

    def output(at: tuple[Index, ...]) -> Expr:
        *images, row, column, feature = at
        points = (Axis(span), Axis(span))
        tile = ix.linearize([*images, row // size, column // size], tiles)
        point = points[0].index * span + points[1].index
        element = products.load([tile, feature // width, point, feature % width])
        return _transformed(output_table, (row % size, column % size), points, element, origin)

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
        *images, tile_row, tile_column, block, a, b, channel = at
        points = (Axis(span), Axis(span))
        values = dict(zip(conv.images, images, strict=False))
        phases = images[len(conv.images) :] or [ix.constant(0)] * 2
        values[conv.channel] = block * channels + channel
        for pixel, tap, tile, point, phase in zip(
            conv.pixels, conv.window, (tile_row, tile_column), points, phases, strict=True
        ):
            place = (tile * size + point.index) * conv.dilation + phase
            # What a ragged tile reads beyond the image reaches only results that are dropped.
            values[pixel] = place.clamp(0, pixel.extent + 2 * conv.dilation - 1)
            values[tap] = ix.constant(0)
        pixel_value = scalar.rewrite(conv.contraction.lhs.load, values)
        assert isinstance(pixel_value, Load)
        if isinstance(pixel_value.tensor, Computed):
            pixel_value = pixel_value.tensor.at(pixel_value.indices)
        return _transformed(table, (a, b), points, pixel_value, origin)

    shape = [*conv.tiles(size), conv.channel.extent // channels, span, span, channels]
    return Computed.of(shape, element, [origin])
