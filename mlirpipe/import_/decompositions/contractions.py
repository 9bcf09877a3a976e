"""Matrix products and convolutions."""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.reductions import total
from mlirpipe.import_.decompositions.table import decomposes, per_dimension, rounds_once, widen
from mlirpipe.import_.decompositions.views import pad, pad_dimension, take_slice
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten
from mlirpipe.import_.sizes.sym_numbers import surely

TRANSPOSED_CONVOLUTIONS = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_weights_are_finite = ContextVar("weights_are_finite", default=True)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`mm` or `bmm` of wide tensors."""
    shape, depth = [*left.shape[:-1], right.shape[-1]], left.shape[-1]
    p.require(depth == right.shape[-2])
    if surely(depth == 0):
        return p.full(shape, 0, left.dtype)
    op = aten.mm.default if left.dim() == 2 else aten.bmm.default
    op = linalg_ops.integer_product if left.dtype == torch.int32 else op
    return p.emit(op, left, right, shape=shape, dtype=left.dtype, computes=True)


def _rows_product(left: Tensor, matrix: Tensor) -> Tensor:
    """All leading dimensions are rows of one product, so a weight is never broadcast."""
    rows = p.reshape(left, [math.prod(left.shape[:-1]), left.shape[-1]])
    return p.reshape(_product(rows, matrix), [*left.shape[:-1], matrix.shape[-1]])


def batch_product(left: Tensor, right: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (
        p.reshape(p.expand(side, batch + side.shape[-2:]), [math.prod(batch), *side.shape[-2:]])
        for side in (left, right)
    )
    return p.reshape(_product(left, right), [*batch, left.shape[-2], right.shape[-1]])


@decomposes(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
@rounds_once
def matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.dim() == right.dim() == 1 and left.is_floating_point():
        p.require(left.shape[0] == right.shape[0])
        return total(left * right)  # A long sum is cut up for the threads.
    if right.dim() == 1:
        return _rows_product(left, right[:, None]).squeeze(-1)
    if right.dim() == 2:
        return _rows_product(left, right)
    if left.dim() == 1:
        return batch_product(left[None], right).squeeze(-2)
    return batch_product(left, right)


def product_with_shared_matrix(left: Tensor, right: Tensor) -> Tensor:
    """`bmm` where every matrix of `right` is the same one, as autograd spells some linears."""
    return matmul(left, right[0])


@decomposes(aten.linear.default)
@rounds_once
def linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = matmul(tensor, weight.t())
    return result if bias is None else result + bias


def _with_addend(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    @rounds_once
    def add(
        addend: Tensor, left: Tensor, right: Tensor, beta: Number = 1, alpha: Number = 1
    ) -> Tensor:
        if not left.is_floating_point():
            beta, alpha = int(beta), int(alpha)
        result = product(left, right) if alpha == 1 else product(left, right) * alpha
        if beta == 0:  # Then even a NaN in the addend is ignored.
            return result
        return result + (addend if beta == 1 else addend * beta)

    return add


decomposes(aten.addmm.default, aten.baddbmm.default, aten.addmv)(_with_addend(matmul))
decomposes(aten.addbmm)(_with_addend(lambda left, right: matmul(left, right).sum(0)))


@decomposes(aten.bilinear)
@rounds_once
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = linear(right, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halfway * left.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@decomposes(aten._cdist_forward)
@rounds_once
def distances(left: Tensor, right: Tensor, order: float, _mode: int | None) -> Tensor:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), order, dim=-1)


@decomposes(aten.convolution)
def convolution(
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = weight.dim() - 2
    strides, padding, dilations, output_padding = (
        per_dimension(values, rank) for values in (strides, padding, dilations, output_padding)
    )
    geometry, weight = (strides, padding, dilations, output_padding, groups), widen(weight)
    if not transposed:
        padded = pad(widen(tensor), [amount for amount in reversed(padding) for _ in range(2)])
        result = _convolve(padded, weight, strides, dilations, groups)
    elif _weights_are_finite.get():
        result = _transposed(tensor, weight, *geometry, (tensor if bias is None else weight).dtype)
    else:
        result = _transposed_by_taps(widen(tensor), weight, *geometry)
    if bias is not None:
        result = result + p.reshape(widen(bias), [bias.numel()] + [1] * rank)
    return p.cast(result, tensor.dtype)


def _convolve(
    tensor: Tensor, weight: Tensor, strides: list[int], dilations: list[int], groups: int
) -> Tensor:
    """A convolution with no padding. Torch-MLIR has groups in two dimensions only."""
    rank = len(strides)
    p.require(tensor.shape[1] == weight.shape[1] * groups)
    if groups > 1 and rank == 1:
        lifted = (tensor.unsqueeze(2), weight.unsqueeze(2), [1, *strides], [1, *dilations])
        return _convolve(*lifted, groups).squeeze(2)
    if groups > 1 and rank == 3 and not tensor.is_floating_point():
        pairs = zip(tensor.chunk(groups, 1), weight.chunk(groups, 0), strict=True)
        return torch.cat([_convolve(*pair, strides, dilations, 1) for pair in pairs], 1)
    geometry = zip(tensor.shape[2:], weight.shape[2:], strides, dilations, strict=True)
    sizes = [(size - gap * (taps - 1) - 1) // stride + 1 for size, taps, stride, gap in geometry]
    p.require(all(size > 0 for size in sizes), "its window is larger than its input")
    shape = [tensor.shape[0], weight.shape[0], *sizes]
    if groups > 1 and rank == 3:
        operands = tensor.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
        steps = [list(map(int, each)) for each in (strides, dilations)]
        call: Any = (linalg_ops.grouped_convolution, *operands, *steps)
        shape[1:2] = groups, shape[1] // groups
        return p.emit(*call, shape=shape, dtype=tensor.dtype, computes=True).flatten(1, 2)
    arguments = (tensor, weight, None, strides, [0] * rank, dilations, False, [0] * rank, groups)
    return p.emit(
        aten.convolution.default, *arguments, shape=shape, dtype=tensor.dtype, computes=True
    )


class _Phases(NamedTuple):
    """Along one dim of a transposed convolution, adjacent phases that one convolution computes.

    The phase of an output is its position modulo the stride. Tap k feeds phase k * dilation.
    """

    first: int
    number: int
    first_tap: int
    """Of the first phase. That of each further phase is the next one."""
    taps: int
    """How many feed each phase."""
    tap_step: int
    dilation: int
    """Between the inputs that those taps read."""
    delay: int
    """Whole strides by which the first tap's output lies beyond its input."""


def _phases(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    """In order. A phase that no tap feeds is left out."""
    common = math.gcd(stride, dilation)
    tap_step, groups = stride // common, list[_Phases]()
    for tap in range(min(kernel, tap_step)):
        (delay, phase), taps = divmod(tap * dilation, stride), len(range(tap, kernel, tap_step))
        if dilation == 1 and groups and groups[-1].taps == taps:
            groups[-1] = groups[-1]._replace(number=groups[-1].number + 1)
        else:
            groups.append(_Phases(phase, 1, tap, taps, tap_step, dilation // common, delay))
    return sorted(groups)


def _transposed(
    tensor: Tensor,
    weight: Tensor,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    output_padding: list[int],
    groups: int,
    dtype: torch.dtype,
) -> Tensor:
    """Ordinary convolutions give each phase of the stride a channel; these then interleave.

    No zero is put between inputs or between taps: it would cost time, and turn an infinity to NaN.
    """
    rank, kernel = len(strides), [int(size) for size in weight.shape[2:]]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    lengths, crops, margins = [], list[int](), list[int]()
    for dim, size in enumerate(tensor.shape[2:]):
        last_tap = dilations[dim] * (kernel[dim] - 1)
        lengths.append(size + last_tap // strides[dim])
        margins[:0] = [lengths[dim] - size] * 2
        wanted = (size - 1) * strides[dim] + last_tap + 1 - padding[dim] + output_padding[dim]
        crops[:0] = -padding[dim], wanted - lengths[dim] * strides[dim]
    phases = list(map(_phases, kernel, strides, dilations))
    # One convolution pads as it loads. For several the image is stored, narrow for tensor cores.
    padded = widen(pad(tensor if max(map(len, phases)) > 1 else widen(tensor), margins))

    def with_phases(chosen: list[_Phases]) -> Tensor:
        """[batch, channels, *phases, *lengths], with every phase of the dims not yet chosen."""
        if (dim := len(chosen)) == rank:
            return p.cast(_convolve_phases(padded, weight, chosen, lengths, groups), dtype)
        found = phases[dim]
        ends = [each.first for each in found[1:]] + [strides[dim]]
        parts = [
            pad_dimension(with_phases([*chosen, each]), 2 + dim, 0, end - each.first - each.number)
            for each, end in zip(found, ends, strict=True)
        ]
        return torch.cat(parts, 2 + dim)

    order = [item for dim in range(2, 2 + rank) for item in (dim + rank, dim)]
    sizes = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    result = with_phases([]).permute(0, 1, *order)
    return pad(p.reshape(result, [*result.shape[:2], *sizes]), crops)


def _convolve_phases(
    padded: Tensor, weight: Tensor, chosen: list[_Phases], lengths: list[int], groups: int
) -> Tensor:
    rank, channels = len(chosen), weight.shape[0]
    numbers, taps = [each.number for each in chosen], [each.taps for each in chosen]
    shape = [channels, *numbers, weight.shape[1], *taps]
    coordinates: list[Tensor | int] = [0, 1 + rank]
    for dim, each in enumerate(chosen):
        phase, tap = (p.positions(shape[n], n, len(shape)) for n in (1 + dim, 2 + rank + dim))
        coordinates.append(each.first_tap + phase + (each.taps - 1 - tap) * each.tap_step)
        end = padded.shape[2 + dim] - each.delay
        padded = take_slice(
            padded, 2 + dim, end - lengths[dim] - (each.taps - 1) * each.dilation, end
        )
    weight = p.lookup(weight, coordinates, shape).flatten(0, rank)
    dilations = [each.dilation for each in chosen]
    result = _convolve(padded, weight, [1] * rank, dilations, groups)
    return result.unflatten(1, (channels, *numbers))


@functools.cache
def with_any_weights(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, with the transposed convolution in it in the form that suits an infinite weight."""

    def call(*args: Any, **kwargs: Any) -> Any:
        token = _weights_are_finite.set(False)
        try:
            return op(*args, **kwargs)
        finally:
            _weights_are_finite.reset(token)

    return call


def _transposed_by_taps(
    tensor: Tensor,
    weight: Tensor,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """Multiplies each input by each tap, and then adds up the products that land on each output.

    It is slower than `_transposed`, whose padding would make NaN of an infinite weight.
    """
    rank, kernel = len(strides), weight.shape[2:]
    rows = weight.flatten(1).unflatten(0, (groups, -1)).mT.flatten(0, 1)
    products = _convolve(tensor, rows[(..., *[None] * rank)], [1] * rank, [1] * rank, groups)
    result = products.unflatten(1, (-1, *kernel))
    for dim, (taps, size) in enumerate(zip(kernel, tensor.shape[2:], strict=True)):
        stride, gap = strides[dim], dilations[dim]
        length = (size - 1) * stride + gap * (taps - 1) + 1 - 2 * padding[dim] + output_padding[dim]
        # This dim's taps and inputs go last. The inputs' dims before it have become outputs'.
        result = result.movedim((2, 2 + rank), (-2, -1))
        reach = p.iota(length) + padding[dim] - p.iota(taps)[:, None] * gap
        source = reach.clamp(0, (size - 1) * stride) // stride
        terms = result.gather(-1, source.expand(*result.shape[:-1], length))
        result = torch.where(source * stride == reach, terms, 0).sum(-2).movedim(-1, 1 + rank)
    return result


@decomposes(aten.convolution_backward)
def convolution_backward(
    gradient: Tensor,
    tensor: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank = weight.dim() - 2
    strides, padding, dilations = (per_dimension(v, rank) for v in (strides, padding, dilations))

    def for_input() -> Tensor:
        geometry = zip(tensor.shape[2:], weight.shape[2:], strides, padding, dilations, strict=True)
        unread = [(n + 2 * edge - gap * (k - 1) - 1) % step for n, k, step, edge, gap in geometry]
        arguments = (strides, padding, dilations, not transposed, unread, groups)
        result = convolution(gradient, weight, None, *arguments)
        return result[(..., *(slice(size) for size in tensor.shape[2:]))]

    def for_weight() -> Tensor:
        """The batch plays the channels, and the gradient plays the filter."""
        image, taps = (gradient, tensor) if transposed else (tensor, gradient)
        image = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        arguments = (dilations, padding, strides, False, [0], groups)
        result = convolution(image, taps.transpose(0, 1), None, *arguments).transpose(0, 1)
        return result[(..., *(slice(size) for size in weight.shape[2:]))]

    def for_bias() -> Tensor:
        return gradient.sum([0, *range(2, gradient.dim())])

    parts = zip((for_input, for_weight, for_bias), wanted, strict=True)
    return tuple(part() if needed else None for part, needed in parts)
