"""Nearest-neighbour and linear resizing.

Which pixel is the nearest, in eager, depends on its rounding, and on shortcuts that only some of
its kernels take. PyTorch's decomposition differs from them, so the picks are read off eager itself.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from mlirpipe.import_ import primitives as p
from mlirpipe.import_.decompositions.indexing import select
from mlirpipe.import_.decompositions.table import decomposes, widen, with_size
from mlirpipe.import_.primitives import aten
from mlirpipe.import_.sym_numbers import likely, surely
from mlirpipe.import_.symbols import Unsupported

_NEAREST = [
    getattr(aten, name.format(rank))
    for name in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
    for rank in (1, 2, 3)
]
_LINEAR = [aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d]
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)
_VECTOR_CHANNELS = 4
"""From this many channels on, eager has a separate kernel for channels-last tensors."""

Scales = Sequence[float | None]


def _nearest(op: OpOverload, tensor: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    scales += (None,) * (len(sizes) - len(scales))
    result = tensor
    for dim, size in enumerate(tensor.shape[2:], 2):
        repeats = _exact_repeats(size, sizes[dim - 2], scales[dim - 2])
        if not repeats:
            with torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
                picks = _picks(op, tensor, dim, [int(each) for each in sizes], scales)
                line = torch.arange(int(size), device="cpu")
                repeats = len(picks) // len(line)
                repeats *= picks.equal(line.repeat_interleave(repeats))
        if repeats:  # A view, which needs no table.
            repeated = p.expand(
                result.unsqueeze(dim + 1), with_size(result.shape, dim, size, repeats)
            )
            result = p.reshape(repeated, with_size(result.shape, dim, size * repeats))
        else:
            result = select(result, dim, p.literal(picks), check="")
    return result


def _exact_repeats(size: int, result: int, scale: float | None) -> int:
    """The factor, if it is a power of two: eager's float32 arithmetic is then exact. Or else 0."""
    found = (n for n in _EXACT_FACTORS if scale in (None, n) and surely(result == n * size))
    return 0 if isinstance(size, int) else next(found, 0)


def _picks(
    op: OpOverload, source: Tensor, dim: int, sizes: Sequence[int], scales: Scales
) -> Tensor:
    """For each position of the result along `dim`, the position that eager reads."""
    shape = source.shape
    rank, size = len(sizes), int(shape[dim])
    # Eager picks a 2-d kernel by the result's height and width. Elsewhere one line is enough.
    sizes = sizes if rank == 2 else with_size([1] * rank, dim - 2, sizes[dim - 2])
    scales = with_size([None] * rank, dim - 2, scales[dim - 2])  # type: ignore[arg-type, list-item]
    dtype = torch.float64 if source.dtype == torch.float64 else torch.float32
    line = torch.arange(size, dtype=dtype, device="cpu").view(
        with_size([1] * (rank + 2), dim, size)
    )
    probes = [line]
    if rank > 1 and shape[1] >= _VECTOR_CHANNELS:
        probes.append(torch.stack([line[:, 0]] * _VECTOR_CHANNELS, -1).movedim(-1, 1))
    place = tuple(slice(None) if each == dim else 0 for each in range(rank + 2))
    first, *others = (op(probe, sizes, *scales)[place].long() for probe in probes)
    if not all(first.equal(other) for other in others):
        raise Unsupported("which pixels it picks depends on how its input is laid out in memory")
    return first


def _by_size_or_factors(
    op: OpOverload, tensor: Tensor, sizes: Sequence[int] | None, factors: Sequence[float] | None
) -> Tensor:
    return _nearest(op, tensor, sizes or _scaled(tensor, factors), *(factors or ()))


def _scaled(tensor: Tensor, factors: Sequence[float] | None) -> list[int]:
    pairs = zip(tensor.shape[2:], factors or (), strict=False)
    return [torch.sym_int(size * factor) for size, factor in pairs]


for _packet in _NEAREST:
    decomposes(_packet.default)(partial(_nearest, _packet.default))
    decomposes(_packet.vec)(partial(_by_size_or_factors, _packet.default))


def _linear(
    tensor: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    """One dim at a time. Only the last dim's pass gathers, so it gets the fewest pixels."""
    p.require(tensor.is_floating_point(), "PyTorch rounds its integers in a way of its own")
    result, scales = widen(tensor), scales + (None,) * (len(sizes) - len(scales))
    *outer, last = range(2, tensor.dim())
    shrinking = [dim for dim in outer if likely(sizes[dim - 2] < tensor.shape[dim])]
    for dim in [*shrinking, last, *(dim for dim in reversed(outer) if dim not in shrinking)]:
        size, count, scale = tensor.shape[dim], sizes[dim - 2], scales[dim - 2]
        steps: Tensor = p.cast(p.iota(count), result.dtype)
        old: Tensor = p.full([], size, result.dtype)
        new: Tensor = p.full([], count, result.dtype)
        if align_corners:
            places = steps * ((old - 1) / (new - 1).clamp(min=1))
        else:
            places = ((steps + 0.5) * (1 / scale if scale else old / new) - 0.5).clamp(min=0)
        places = torch.where(old == new, steps, places)  # Eager then ignores the scale.
        below = p.cast(places, torch.int64).clamp(max=size - 1)
        share = p.reshape((places - below).clamp(0, 1), [count] + [1] * (tensor.dim() - 1 - dim))
        above = torch.where(old == new, below, below + 1).clamp(max=size - 1)
        left, right = (select(result, dim, index, check="") for index in (below, above))
        result = left * (1 - share) + right * share
    return p.cast(result, tensor.dtype)


def _linear_by_size_or_factors(
    tensor: Tensor,
    sizes: Sequence[int] | None,
    align_corners: bool,
    factors: Sequence[float] | None,
) -> Tensor:
    return _linear(tensor, sizes or _scaled(tensor, factors), align_corners, *(factors or ()))


for _packet in _LINEAR:
    decomposes(_packet.default)(_linear)
    decomposes(_packet.vec)(_linear_by_size_or_factors)


@contextmanager
def keeping_resizes_whole() -> Iterator[None]:
    """Around AOTAutograd's tracing, which would otherwise apply PyTorch's decomposition itself."""
    # The gradient of PyTorch's linear decomposition compiles, and that of the whole op does not.
    packets = _NEAREST if torch.is_grad_enabled() else _NEAREST + _LINEAR
    ops = [op for packet in packets for op in (packet.default, packet.vec)]
    keys = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
    removed = [
        (op, key, op.py_kernels.pop(key)) for op in ops for key in keys if key in op.py_kernels
    ]
    for op in ops:
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, key, kernel in removed:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()
