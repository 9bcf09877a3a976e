"""The few ops that reach MLIR, and the stand-in tensors that decompositions build them from.

A primitive is either an ATen op whose Torch-MLIR lowering is exact for the operands that it gets
here, or a function in `linalg_ops`. Everything else is decomposed into these, or falls back.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload

from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.element_types import DTYPES, dtype_name
from mlirpipe.import_.sizes.sym_numbers import SYM_TYPES, Formula, from_torch, surely, to_torch
from mlirpipe.import_.sizes.symbols import Symbols, Unsupported
from mlirpipe.sizes import Size, Symbolic

aten = torch.ops.aten
Number = bool | int | float

_serials = itertools.count()
current_symbols: ContextVar[Symbols] = ContextVar("current_symbols")
"""Those of the graph whose op is being decomposed."""
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    float: lambda tensor: tensor,
    math.sqrt: torch.sqrt,
    max: torch.maximum,
    min: torch.minimum,
}
"""The functions of a `Formula` that are not operators which tensors have too."""


@dataclass(eq=False)
class Value:
    """The result of one primitive, or an operand of the op being decomposed when `op` is None."""

    shape: tuple[Size, ...]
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


_Node = TypeVar("_Node", bound=Any)


def dependencies(
    results: Iterable[_Node], operands_of: Callable[[Any], Iterable[Any]] = Value.operands
) -> list[_Node]:
    """`results` and every value that they are computed from, operands first."""
    found = set(results)
    pending = list(found)
    while pending:
        fresh = set(operands_of(pending.pop())) - found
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
        shape = [to_torch(size, current_symbols.get()) for size in value.shape]
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=value.dtype, device="cpu")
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


def sizes_of(shape: Sequence[Any]) -> tuple[Size, ...]:
    """In a form whose comparisons add no guards."""
    return tuple(map(from_torch, shape))


def is_empty(tensor: Tensor) -> bool:
    """Whether it is so in every call. Primitives work on those that are only sometimes empty."""
    return 0 in sizes_of(tensor.shape)


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether two shapes are equal in every call."""
    return sizes_of(left) == sizes_of(right)


def require(condition: Any, reason: str = "its operands' shapes do not agree") -> None:
    if not condition:
        raise Unsupported(reason)


def prefer_pytorch_unless(condition: Any, reason: str) -> None:
    """For a form that is right at any size, but slow at some. `fallback=False` still gets it."""
    require(current_symbols.get().may_fix or surely(condition), reason)


def emit(
    op: Callable[..., Any],
    *args: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    computes: bool = False,
) -> Traced:
    """Apply a primitive. An empty result is never computed, so it needs no operands."""
    shape = sizes_of(shape)
    if 0 in shape:
        return Traced(Value(tuple(shape), dtype, linalg_ops.full, (0,)))

    def unwrap(arg: Any) -> Any:
        if isinstance(arg, list):
            return [unwrap(item) for item in arg]
        if not isinstance(arg, Tensor):
            # Torch-MLIR is given only ints.
            is_fixed = isinstance(op, OpOverload) and isinstance(arg, torch.SymInt)
            return int(arg) if is_fixed else from_torch(arg)
        if is_empty(arg):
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
    if isinstance(number, SYM_TYPES):
        number = float(number) if isinstance(number, torch.SymFloat) else int(number)
    if isinstance(number, complex):
        raise Unsupported("complex numbers are not supported")
    if dtype not in DTYPES:
        raise Unsupported(f"{dtype_name(dtype)} tensors are not supported")
    wide = torch.float64 if isinstance(number, float) else torch.int64
    with torch._C._DisableTorchDispatch():
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()


def full(shape: Sequence[int], number: Number, dtype: torch.dtype) -> Traced:
    if isinstance(number, SYM_TYPES):
        return expand(cast(_computed(from_torch(number)), dtype), shape)
    return emit(linalg_ops.full, as_element(number, dtype), shape=shape, dtype=dtype)


def _computed(number: Any) -> Tensor:
    """A number that depends on sizes, computed in kernels as Python would."""
    if isinstance(number, Formula):
        operands = [cast(_computed(operand), torch.float64) for operand in number.operands]
        return _ON_TENSORS.get(number.function, number.function)(*operands)
    if isinstance(number, Symbolic):
        return emit(linalg_ops.size_value, number, shape=[], dtype=torch.int64)
    return full([], number, torch.float64 if isinstance(number, float) else torch.int64)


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
    if value.shape == sizes_of(shape):
        return Traced(value)
    return emit(linalg_ops.reshape, Traced(value), shape=shape, dtype=value.dtype)


def expand(tensor: Tensor, shape: Sequence[int]) -> Traced:
    if surely(tensor.numel() == math.prod(shape)):
        return reshape(tensor, shape)
    return emit(linalg_ops.broadcast, aligned(tensor, shape), shape=shape, dtype=tensor.dtype)


def aligned(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor` as an operand that is broadcast to `shape`. In linalg, only a static 1 is."""
    given, wanted = sizes_of(tensor.shape), sizes_of(shape[len(shape) - tensor.dim() :])
    if all(size in (1, extent) for size, extent in zip(given, wanted, strict=True)):
        return tensor
    pairs = zip(tensor.shape, shape[len(shape) - tensor.dim() :], strict=True)
    return reshape(tensor, [n if not surely(size == 1) and size == n else 1 for size, n in pairs])


def lookup(
    source: Tensor, coordinates: Sequence[Tensor | int], shape: Sequence[int], check: str = ""
) -> Traced:
    """A tensor of `shape` whose elements are read from `source`.

    Each dimension of `source` has a coordinate: an int64 tensor that broadcasts to `shape`, or the
    number of the result's dimension to follow. With `check`, one out of range raises that message.
    """
    for size, coordinate in zip(source.shape, coordinates, strict=True):
        if isinstance(coordinate, Tensor) and 0 not in sizes_of(shape):
            require(size > 0, "it reads a tensor with no elements")
    places = [aligned(c, shape) if isinstance(c, Tensor) else c for c in coordinates]
    arguments = (source, places, check)
    return emit(linalg_ops.lookup, *arguments, shape=shape, dtype=source.dtype)


def checked(tensor: Tensor, condition: Tensor, message: str) -> Traced:
    """`tensor` itself. Computing it raises `message` wherever `condition` is false."""
    arguments = (tensor, condition, message)
    return emit(linalg_ops.checked, *arguments, shape=tensor.shape, dtype=tensor.dtype)


def refused(shape: Sequence[int], dtype: torch.dtype, reason: str) -> Traced:
    """A result that cannot be computed. Its op is still compiled where nothing reads it."""
    return Traced(Value(sizes_of(shape), dtype, refusal=reason))
