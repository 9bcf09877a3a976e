"""Random operands, and how far a result is from the one expected."""

import math
from collections.abc import Iterator, Sequence

import torch

from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.index_ir.torch_ops import DTYPES

POISON = 0x7F
"""The byte that fills outputs first. As a float it is huge; a NaN could be the right answer."""
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_INTEGER_RANGES = ((0, 8), (1, 4), (0, 2), (0, 1))
"""An integer may be an index or a divisor, so these are tried until one serves."""


def random_operands(tensors: Sequence[Tensor]) -> Iterator[list[torch.Tensor]]:
    """Sets of operands from ever narrower ranges, to try until one passes a kernel's checks."""
    generator = torch.Generator().manual_seed(0)
    for attempt, integers in enumerate(_INTEGER_RANGES):
        values = [_random(tensor, integers, generator) for tensor in tensors]
        yield [value.abs() if attempt and value.is_floating_point() else value for value in values]


def _random(tensor: Tensor, integers: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    dtype = DTYPES[tensor.dtype]
    if dtype == torch.bool:
        return torch.randint(0, 2, tensor.shape, generator=generator).bool()
    if not dtype.is_floating_point:
        return torch.randint(*integers, tensor.shape, generator=generator, dtype=dtype)
    values = torch.rand(tensor.shape, generator=generator)
    if not tensor.is_constant:
        return values.sub_(0.5).mul_(2).to(dtype)
    if len(tensor.shape) < 2:
        return values.add_(0.5).to(dtype)
    # As a layer's weights are scaled, so that what follows a product is not saturated.
    return values.sub_(0.5).mul_(4 / math.sqrt(tensor.size / max(tensor.shape))).to(dtype)


def tolerance(dtypes: Sequence[torch.dtype]) -> float:
    """The largest `worst_error` allowed in a kernel whose operands and results have these types."""
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def worst_error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest error of any element, relative to its own size plus the usual size."""
    return max(float(_errors(*pair).max()) for pair in zip(results, expected, strict=True))


def typical_error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The root mean square of those errors, in the result where it is largest."""
    pairs = zip(results, expected, strict=True)
    return max((float(_errors(*pair).square().mean().sqrt()) for pair in pairs), default=0.0)


def _errors(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    result, expected = result.cpu().reshape(-1), expected.cpu().reshape(-1)
    if not expected.is_floating_point():
        differs = result.view(torch.uint8) != expected.contiguous().view(torch.uint8)
        return torch.where(differs, math.inf, 0.0)
    wide = torch.promote_types(expected.dtype, torch.float32)
    result, expected = result.to(wide), expected.to(wide)
    sizes = expected.abs().nan_to_num_(0.0, 0.0)
    scale = sizes.add_(sizes.mean().nan_to_num_() + torch.finfo(wide).tiny)
    errors = (result - expected).abs_().div_(scale).nan_to_num_(math.inf, math.inf)
    return errors.masked_fill_((result == expected) | (result.isnan() & expected.isnan()), 0.0)
