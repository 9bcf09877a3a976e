"""Tensors and the graph that they form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Expr, Load, find, is_constant, sizes_in
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.scalar import rewrite
from mlirpipe.mlir.locations import Origin
from mlirpipe.sizes import Size, is_static, value_of


class Tensor:
    """A dense, row-major tensor. The base class is one that is given, such as an argument."""

    is_exact = False
    """For an argument: whether it is marked `mlirpipe.exact`."""
    bounds: tuple[int, int] | None = None
    """For an argument: its `mlirpipe.bounds`."""

    def __init__(self, shape: Sequence[Size], dtype: str, is_constant: bool = False) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.is_constant = is_constant
        """Whether it depends on weights alone, and so is the same in every call."""

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * dtypes.BYTES[self.dtype]

    @property
    def operands(self) -> list[Tensor]:
        return []

    def at_sizes(self, symbols: Sequence[Size] | Mapping[int, Size]) -> Tensor:
        """A new argument of this type, with these values put in for the symbols."""
        return Tensor([value_of(n, symbols) for n in self.shape], self.dtype, self.is_constant)

    def load(self, indices: Iterable[Index]) -> Load:
        return Load(self, tuple(indices))

    def load_flat(self, address: Index) -> Load:
        load = self.load(ix.delinearize(address, self.shape))
        # Working the address out again from the indices can give an equal but messier sum.
        vars(load)["address"] = address
        return load

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{'x'.join(map(str, (*self.shape, self.dtype)))}>"


class Literal(Tensor):
    """An `arith.constant` whose elements differ."""

    def __init__(self, shape: Sequence[Size], dtype: str, elements: ir.Attribute) -> None:
        super().__init__(shape, dtype, is_constant=True)
        self.elements = elements


class Computed(Tensor):
    """The tensor whose element at `axes` is `body`."""

    name = ""
    """Inside a kernel, the name (`mlirpipe.stage`) by which a schedule finds it."""
    is_part = False
    """Whether it is only a piece of the expression of a named tensor."""

    def __init__(self, axes: Sequence[Axis], body: Expr, origins: Iterable[Origin]) -> None:
        super().__init__([axis.extent for axis in axes], body.dtype)
        self.axes, self.body = tuple(axes), body
        self.origins = list(dict.fromkeys(origins))
        self.is_constant = is_static(*self.shape) and is_constant(body)

    @classmethod
    def of(
        cls,
        shape: Sequence[Size],
        element: Callable[[tuple[Index, ...]], Expr],
        origins: Iterable[Origin],
    ) -> Computed:
        axes = [Axis(extent) for extent in shape]
        return cls(axes, element(tuple(axis.index for axis in axes)), origins)

    @classmethod
    def over(cls, axes: Sequence[Axis], element: Expr, origins: Iterable[Origin]) -> Computed:
        """The tensor that stores a part of another's body. It gets axes of its own."""
        shape = [axis.extent for axis in axes]
        return cls.of(shape, lambda at: rewrite(element, dict(zip(axes, at, strict=True))), origins)

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(axis.index for axis in self.axes)

    @property
    def loads(self) -> list[Load]:
        return find(self.body, Load)

    @property
    def operands(self) -> list[Tensor]:
        return list(dict.fromkeys(load.tensor for load in self.loads))

    @property
    def reshaped_from(self) -> Tensor | None:
        """The tensor that this one is, element for element, if there is one."""
        body = self.body
        if self.name or not isinstance(body, Load) or body.tensor.size != self.size:
            return None
        return body.tensor if body.address == ix.linearize(self.indices, self.shape) else None

    def at(self, indices: Sequence[Index]) -> Expr:
        """The element at `indices`, computed and not loaded."""
        return rewrite(self.body, dict(zip(self.axes, indices, strict=True)))

    def add_origins(self, origins: Iterable[Origin]) -> None:
        self.origins = list(dict.fromkeys([*self.origins, *origins]))


class Prepared(Tensor):
    """A new argument of a kernel, which a constant kernel is to compute as `source` does."""

    def __init__(self, source: Computed) -> None:
        super().__init__(source.shape, source.dtype, is_constant=True)
        self.source = source


@dataclass(eq=False)
class Call:
    """A `func.call`: a kernel, or anything else that the graph does not look into."""

    callee: str
    operands: list[Tensor]
    origins: list[Origin]
    sizes: list[Size] = field(default_factory=list)
    """The values of the callee's symbols."""
    results: list[CallResult] = field(default_factory=list)
    updates: dict[int, int] = field(default_factory=dict)
    """By the position of a result, that of the operand which it is, changed in place."""
    after: list[Tensor] = field(default_factory=list)
    """What must be computed first, because it reads the memory that this call changes."""
    callee_type: ir.FunctionType | None = None
    """Of a callee that may have a `?` where the graph knows the size."""

    def add_result(self, shape: Sequence[Size], dtype: str, is_constant: bool) -> CallResult:
        self.results.append(CallResult(shape, dtype, is_constant, self))
        return self.results[-1]


class CallResult(Tensor):
    def __init__(self, shape: Sequence[Size], dtype: str, is_constant: bool, call: Call) -> None:
        super().__init__(shape, dtype, is_constant)
        self.call = call

    @property
    def operands(self) -> list[Tensor]:
        return self.call.after + self.call.operands

    @property
    def updated(self) -> int | None:
        """The position of the operand whose memory it takes over, if any."""
        return self.call.updates.get(self.call.results.index(self)) if self.call.updates else None


def reshaped(source: Tensor, shape: Sequence[Size], origins: Iterable[Origin]) -> Computed:
    storage = storage_of(source)
    if isinstance(source, Computed) and storage is not source:
        origins = [*origins, *source.origins]
    return Computed.of(shape, lambda at: storage.load_flat(ix.linearize(at, shape)), origins)


def storage_of(tensor: Tensor) -> Tensor:
    """The tensor whose memory `tensor` is, behind any reshapes."""
    while isinstance(tensor, Computed) and (source := tensor.reshaped_from):
        tensor = source
    return tensor


def in_order(results: Iterable[Tensor]) -> list[Tensor]:
    """Everything that `results` need, operands first. Deep models rule out recursion."""
    finished: dict[Tensor, None] = {}
    entered: set[Tensor] = set()
    stack = list(results)[::-1]
    while stack:
        tensor = stack[-1]
        if tensor in entered:
            finished.setdefault(stack.pop())
            continue
        entered.add(tensor)
        stack.extend(operand for operand in tensor.operands[::-1] if operand not in entered)
    return list(finished)


@dataclass
class Graph:
    """A function on tensors."""

    arguments: list[Tensor]
    results: list[Tensor]
    is_exact: bool = False
    """Whether the function is marked `mlirpipe.exact`."""
    updates: dict[int, Tensor] = field(default_factory=dict)
    """By their positions, the results that share their memory with an argument."""

    def must_be_exact(self, constant: Tensor) -> bool:
        """Whether products with `constant` may change by no more than the order of rounding."""
        return self.is_exact or any(tensor.is_exact for tensor in in_order([constant]))

    def computed(self) -> list[Computed]:
        return [tensor for tensor in in_order(self.results) if isinstance(tensor, Computed)]

    def sizes(self) -> list[Size]:
        """The sizes in its shapes and indices, in an order that is the same in every process."""
        computed = self.computed()
        shapes = [size for tensor in (*self.arguments, *computed) for size in tensor.shape]
        return shapes + sorted({n for tensor in computed for n in sizes_in(tensor.body)}, key=str)

    def pinned(self) -> set[Tensor]:
        """The tensors that something other than an expression needs, so they must exist."""
        return {*self.results, *self.given_to_calls()}

    def given_to_calls(self) -> set[Tensor]:
        called = [tensor for tensor in in_order(self.results) if isinstance(tensor, CallResult)]
        return {operand for result in called for operand in result.operands}

    def rewrite_each(self, change: Callable[[Computed], Computed | None]) -> None:
        """Offer each computed tensor to `change`, operands first.

        `change` may edit the body in place. Or it returns a view, of the same shape, of a tensor
        that takes the old one's place; later tensors then read through that view.
        """
        views: dict[Tensor, Computed] = {}
        pinned = self.pinned()

        def read_through(node: Expr) -> Expr | None:
            if isinstance(node, Load) and node.tensor in views:
                return views[node.tensor].at(node.indices)
            return None

        for tensor in self.computed():
            if any(operand in views for operand in tensor.operands):
                tensor.body = rewrite(tensor.body, {}, read_through)
            if tensor in pinned and tensor.reshaped_from:
                continue
            if view := change(tensor):
                views[tensor] = view
                tensor.body = view.at(tensor.indices)
