"""The table itself, and what its entries share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from mlirpipe.import_.linalg.element_types import compute_dtype
from mlirpipe.import_.linalg.primitives import aten, cast

Function = TypeVar("Function", bound=Callable[..., Any])

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}

BY_NAME: dict[str, Callable[..., Any]] = {}
"""For the ops of other libraries, which exist only once those are imported."""

REFUSALS: dict[OpOverloadPacket, str] = {
    aten._local_scalar_dense: "it reads a tensor's value in Python",
    aten.linspace: "it reads its bounds in Python",
    aten.logspace: "it reads its bounds in Python",
}
"""Ops that fall back although PyTorch may have a decomposition for them, with the reason."""


def decomposes(*ops: OpOverload | OpOverloadPacket) -> Callable[[Function], Function]:
    """Enter a function in the table. A packet stands for its overloads that write nothing."""

    def register(function: Function) -> Function:
        for op in ops:
            is_one = isinstance(op, OpOverload)
            overloads = [op] if is_one else [getattr(op, name) for name in op.overloads()]
            DECOMPOSITIONS.update({o: function for o in overloads if not o._schema.is_mutable})
        return function

    return register


def widen(tensor: Tensor) -> Tensor:
    return cast(tensor, compute_dtype(tensor.dtype))


def rounds_once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compute on widened tensors, and give the result the dtype of the first."""

    @functools.wraps(function)
    def wrapper(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rest = [
            widen(arg) if isinstance(arg, Tensor) and arg.dtype != torch.bool else arg
            for arg in args
        ]
        return cast(function(widen(first), *rest, **kwargs), first.dtype)

    return wrapper


def axis(dim: int, tensor: Tensor) -> int:
    """`dim` counted from the front. A 0-d tensor accepts 0 and -1."""
    return dim % max(tensor.dim(), 1)


def with_size(shape: Sequence[int], dim: int, *sizes: int) -> list[int]:
    """`shape` with dimension `dim` replaced by `sizes`."""
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def per_dimension(values: int | Sequence[int], rank: int) -> list[int]:
    """ATen lets one stride, padding or dilation stand for every dimension."""
    values = [values] if isinstance(values, int | torch.SymInt) else list(values)
    return values * rank if len(values) == 1 else values
