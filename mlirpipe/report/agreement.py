"""How far results are from what they should be."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FULL_PRECISION_TOLERANCE = 1e-4
_PIECE = 1 << 16


def default_tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """The relative error that rounding explains, given the dtypes that a model computes in."""
    return max([_FULL_PRECISION_TOLERANCE, *(_TOLERANCES.get(dtype, 0) for dtype in dtypes)])


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In the L2 norm. It is infinite if shapes, dtypes, integers, NaNs or infinities differ."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    actual, expected = (tensor.detach().to_dense().cpu() for tensor in (actual, expected))
    if expected.is_complex():
        actual, expected = (torch.stack([x.real, x.imag]) for x in (actual, expected))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    if expected.dtype != torch.float64:  # A sum of these squares cannot leave the range of f64.
        gap, size = _squared_norms(actual.flatten(), expected.flatten())
        if math.isfinite(gap) and 0 < size < math.inf:
            return math.sqrt(gap / size)
    actual, expected = actual.double(), expected.double()
    finite = actual.isfinite() & expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    if torch.equal(actual, expected):
        return 0.0
    # Scaled, so that the squares neither overflow nor vanish.
    scale = torch.maximum(actual.abs().max(), expected.abs().max())
    return float((actual / scale - expected / scale).norm() / (expected / scale).norm())


def _squared_norms(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Of their difference and of `expected`, in pieces whose temporaries stay in the cache."""
    gap = size = 0.0
    for left, right in zip(actual.split(_PIECE), expected.split(_PIECE), strict=True):
        wide = right.double()
        gap += float((left - wide).square().sum())
        size += float(wide.square().sum())
    return gap, size


def worst_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    if len(actual) != len(expected):
        return math.inf
    return max(map(relative_error, actual, expected), default=0.0)


def describe_error(error: float) -> str:
    if math.isinf(error):
        return "shapes, integers, zeros, NaNs or infinities differ"
    return f"relative L2 error {error:.1e}"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Around a reference: by default, cuDNN rounds the operands of an f32 convolution."""
    cudnn = torch.backends.cudnn
    settings = {each: each.fp32_precision for each in (cudnn.conv, cudnn.rnn)}
    try:
        for each in settings:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in settings.items():
            each.fp32_precision = precision
