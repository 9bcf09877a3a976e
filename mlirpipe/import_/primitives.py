"""The few ops that reach MLIR, and the stand-in tensors that decompositions build them from.

A primitive is either an ATen op whose Torch-MLIR lowering is exact for the operands that it gets
here, or a function in `linalg_ops`. Everything else is decomposed into these, or falls back.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlirpipe.import_ import linalg_ops
from mlirpipe.import_.element_types import DTYPES, dtype_name

aten = torch.ops.aten
Number = bool | int | float

_serials = itertools.count()


class Unsupported(Exception):
    """An op cannot be compiled. The text is the reason that the user reads."""


@dataclass(eq=False)
class Value:
    """The result of one primitive, or an operand of the op being decomposed when `op` is None."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    op: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    computes: bool = False
    """Whether it does arithmetic, as opposed to moving or converting data."""
    refusal: str | None = None
    """Why the op must fall back if this value is needed."""
    serial: int = field(default_factory=lambda: next(_serials))

    def operands(self) -> Iterator["Value"]:
        for arg in self.args:
            items = arg if isinstance(arg, list) else [arg]
            yield from (item for item in items if isinstance(item, Value))


def dependencies(results: Sequence[Value]) -> list[Value]:
    """`results` and every value that they are computed from, operands first."""
    found = set(results)
    pending = list(found)
    while pending:
        fresh = set(pending.pop().operands()) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda value: value.serial)


class Traced(torch.Tensor):
    """A tensor with no data. It always claims to be contiguous, since values have no layout."""

    value: Value
    writes: list[int]
    """How often its storage has been written in place. Views share the one-item list."""
    writes_seen: int

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type["Traced"], value: Value) -> "Traced":
        if value.dtype not in DTYPES:
            raise Unsupported(f"{dtype_name(value.dtype)} tensors are not supported")
        tensor = Tensor._make_wrapper_subclass(cls, value.shape, dtype=value.dtype, device="cpu")
        tensor.value, tensor.writes, tensor.writes_seen = value, [0], 0
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unsupported(f"{op} was called outside the tracer")

    def __repr__(self) -> str:
        return f"Traced({self.value.shape}, {self.value.dtype})"


def value_of(tensor: Tensor) -> Value:
    if not isinstance(tensor, Traced):
        return literal(tensor).value
    if tensor.writes_seen != tensor.writes[0]:
        raise Unsupported("its decomposition writes through a view")
    return tensor.value


def emit(
    op: Callable[..., Any],
    *args: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    computes: bool = False,
) -> Traced:
    """Apply a primitive. An empty result is never computed, so it needs no operands."""
    if 0 in shape:
        return Traced(Value(tuple(shape), dtype, linalg_ops.full, (0,)))

    def unwrap(arg: Any) -> Any:
        if isinstance(arg, list):
            return [unwrap(item) for item in arg]
        if not isinstance(arg, Tensor):
            return arg
        if arg.numel() == 0:
            raise Unsupported("it reads a tensor with no elements")
        return value_of(arg)

    return Traced(Value(tuple(shape), dtype, op, tuple(map(unwrap, args)), computes))


def literal(tensor: Tensor) -> Traced:
    """A small tensor of real data, which a decomposition made with `torch.tensor`."""
    with torch._C._DisableTorchDispatch():
        items = tuple(tensor.flatten().tolist())
    return emit(linalg_ops.literal, items, shape=tensor.shape, dtype=tensor.dtype)


def as_element(number: Number, dtype: torch.dtype) -> Number:
    """`number` as eager converts it for a tensor of `dtype`: rounded, or wrapped around."""
    if isinstance(number, complex):
        raise Unsupported("complex numbers are not supported")
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype_name(dtype)} tensors are not supported")
    wide = torch.float64 if isinstance(number, float) else torch.int64
    with torch._C._DisableTorchDispatch():
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()


def full(shape: Sequence[int], number: Number, dtype: torch.dtype) -> Traced:
    return emit(linalg_ops.full, as_element(number, dtype), shape=shape, dtype=dtype)


def iota(size: int) -> Traced:
    return emit(linalg_ops.iota, shape=[size], dtype=torch.int64)


def positions(size: int, dim: int, rank: int) -> Traced:
    """0 to `size` - 1 along `dim`, shaped to broadcast against a tensor of `rank` dimensions."""
    return reshape(iota(size), [size if axis == dim % rank else 1 for axis in range(rank)])


def same(tensor: Tensor) -> Traced:
    """Another tensor with the same value, which can be written without changing `tensor`."""
    return Traced(value_of(tensor))


def cast(tensor: Tensor, dtype: torch.dtype) -> Traced:
    value = value_of(tensor)
    if value.dtype == dtype:
        return Traced(value)
    if value.op is linalg_ops.full:
        return full(value.shape, value.args[0], dtype)
    return emit(linalg_ops.cast, tensor, value.dtype, shape=value.shape, dtype=dtype)


def reshape(tensor: Tensor, shape: Sequence[int]) -> Traced:
    value = value_of(tensor)
    if math.prod(shape) != tensor.numel():
        raise Unsupported(f"its decomposition reshapes {list(value.shape)} to {list(shape)}")
    if value.op is linalg_ops.reshape:
        value = value.args[0]
    if value.shape == tuple(shape):
        return Traced(value)
    return emit(linalg_ops.reshape, Traced(value), shape=shape, dtype=value.dtype)


def expand(tensor: Tensor, shape: Sequence[int]) -> Traced:
    if tensor.numel() == math.prod(shape):
        return reshape(tensor, shape)
    return emit(aten.broadcast_to.default, tensor, list(shape), shape=shape, dtype=tensor.dtype)


def lookup(
    source: Tensor, coordinates: Sequence[Tensor | int], shape: Sequence[int], check: str = ""
) -> Traced:
    """A tensor of `shape` whose elements are read from `source`.

    Each dimension of `source` has a coordinate: an int64 tensor that broadcasts to `shape`, or the
    number of the result's dimension to follow. With `check`, one out of range raises that message.
    """
    arguments = (source, list(coordinates), check)
    return emit(linalg_ops.lookup, *arguments, shape=shape, dtype=source.dtype)


def checked(tensor: Tensor, condition: Tensor, message: str) -> Traced:
    """`tensor` itself. Computing it raises `message` wherever `condition` is false."""
    arguments = (tensor, condition, message)
    return emit(linalg_ops.checked, *arguments, shape=tensor.shape, dtype=tensor.dtype)


def refused(shape: Sequence[int], dtype: torch.dtype, reason: str) -> Traced:
    """A result that cannot be computed. Its op is still compiled where nothing reads it."""
    return Traced(Value(tuple(shape), dtype, refusal=reason))
