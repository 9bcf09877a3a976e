"""Reads the `dynamic_shapes` of `compile` and its kin, and picks the shapes to trace with."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _DerivedDim, _DimHint, _DimHintType

from mlirpipe.errors import CompileError, InputError
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.structure import contents

Shapes = tuple[tuple[int, ...], ...]
Place = tuple[int, int]
"""The position of a tensor among a call's, and one of its dimensions."""

_NO_BOUND = 1 << 62


@dataclass(frozen=True)
class Freedom:
    """What the user says of one size that may vary."""

    must_vary: bool = False
    least: int = 0
    most: int = _NO_BOUND
    root: str | None = None
    """Sizes with the same root are `scale * root + offset`."""
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Varying:
    """The sizes of a call that are to be symbolic."""

    sizes: dict[Place, Freedom]
    is_required: bool = False
    """Whether the user named them. If not, a model that cannot be traced so is traced static."""

    def conditions(self, shapes: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, str]]:
        """What the user has promised of these shapes, which may be symbolic."""
        roots: dict[str, tuple[Any, Freedom]] = {}
        for (position, dim), free in self.sizes.items():
            size, name = shapes[position][dim], f"dimension {dim} of input {position}"
            yield size >= free.least, f"{name} must be at least {free.least}"
            if free.most < _NO_BOUND:
                yield size <= free.most, f"{name} must be at most {free.most}"
            if free.scale != 1:
                yield (size - free.offset) % free.scale == 0, f"{name} must follow from {free.root}"
            if free.root is not None:
                first, other = roots.setdefault(free.root, (size, free))
                agrees = (size - free.offset) * other.scale == (first - other.offset) * free.scale
                yield agrees, f"{name} must agree with the other sizes named {free.root}"

    def check(self, shapes: Shapes) -> None:
        for holds, text in self.conditions(shapes):
            if not holds:
                raise InputError(f"by dynamic_shapes, {text}, but the shapes are {_listed(shapes)}")

    def for_export(self, shapes: Shapes) -> tuple[dict[int, Any], ...]:
        """Export's `dynamic_shapes`. It would trace 0 or 1 as a larger size, so those are fixed."""
        found: tuple[dict[int, Any], ...] = tuple({} for _ in shapes)
        for (position, dim), free in self.sizes.items():
            if shapes[position][dim] > 1:
                found[position][dim] = Dim.DYNAMIC if free.must_vary else Dim.AUTO
        return found

    def to_trace(self, shapes: Shapes) -> list[Shapes]:
        """Shapes whose trace may serve `shapes`, the most general first and `shapes` last.

        A size of 1 may be one that broadcasts, or one that is larger in other calls.
        """
        ones = [place for place in self.sizes if shapes[place[0]][place[1]] == 1]
        widened: list[list[Place]] = [ones, [place for place in ones if place[1] == 0], []]
        candidates = (
            tuple(
                tuple(size + ((position, dim) in places) for dim, size in enumerate(shape))
                for position, shape in enumerate(shapes)
            )
            for places in widened
        )
        return list(dict.fromkeys(candidates))


def shapes_of(tensors: Sequence[Any]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def stopping_unless_serving(traced: Sequence[Sequence[Any]], wanted: Shapes) -> Callable[[], None]:
    """A check that raises once the trace has assumed something that is false of `wanted`.

    Tracing is slow, and a model that treats a batch of 1 apart usually does so in its first lines.
    """
    pairs = [
        (size.node, value)
        for shape, values in zip(traced, wanted, strict=False)
        for size, value in zip(shape, values, strict=True)
        if isinstance(size, torch.SymInt)
    ]
    if all(node.hint == value for node, value in pairs):
        return lambda: None
    sizes = {node.expr: sympy.Integer(value) for node, value in pairs}
    guards, checked = pairs[0][0].shape_env.guards, 0

    def check() -> None:
        nonlocal checked
        for guard in guards[checked:]:
            if guard.expr.xreplace(sizes) is sympy.false:
                raise CompileError(f"the trace assumes {guard.expr}")
        checked = len(guards)

    return check


def everything(shapes: Shapes) -> Varying:
    return Varying({(n, dim): Freedom() for n, s in enumerate(shapes) for dim in range(len(s))})


def changed(shapes: Shapes, earlier: Sequence[Shapes]) -> Varying:
    """The sizes that were different in some earlier call."""
    alike = [other for other in earlier if list(map(len, other)) == list(map(len, shapes))]
    places = everything(shapes).sizes.items()
    return Varying(
        {(n, d): f for (n, d), f in places if any(s[n][d] != shapes[n][d] for s in alike)}
    )


def declared(model: Any, arguments: Arguments, dynamic_shapes: Any) -> Varying:
    """`dynamic_shapes` is a bool, or as `torch.export.export` takes it."""
    shapes = shapes_of(arguments.tensors)
    if dynamic_shapes is None or isinstance(dynamic_shapes, bool):
        return everything(shapes) if dynamic_shapes else Varying({})
    if isinstance(model, ExportedProgram):
        raise InputError("an ExportedProgram already fixes which of its shapes are dynamic")
    sizes = {}
    for position, entry in enumerate(_by_tensor(model, arguments, dynamic_shapes)):
        rank = len(shapes[position])
        if isinstance(entry, tuple | list) and len(entry) == rank:
            entry = dict(enumerate(entry))
        if not isinstance(entry, dict | None):
            raise InputError(
                f"for input {position}, dynamic_shapes needs a dict by dimension or a tuple of "
                f"{rank}, not {entry!r}"
            )
        for dim, item in (entry or {}).items():
            if not isinstance(dim, int) or not -rank <= dim < rank:
                raise InputError(
                    f"dynamic_shapes names dimension {dim!r} of input {position}, which has {rank}"
                )
            if free := _freedom(item):
                sizes[position, dim % rank] = free
    return Varying(sizes, is_required=True)


def _freedom(dim: Any) -> Freedom | None:
    if dim is None or isinstance(dim, int):
        return None
    if not isinstance(dim, Dim | _DimHint):
        raise InputError(f"dynamic_shapes holds {dim!r}, which is no torch.export.Dim")
    bounds = int(dim.min or 0), _NO_BOUND if dim.max is None else int(min(dim.max, _NO_BOUND))
    if isinstance(dim, _DimHint):
        is_static = dim.type is _DimHintType.STATIC
        return None if is_static else Freedom(dim.type is _DimHintType.DYNAMIC, *bounds)
    if isinstance(dim, _DerivedDim):
        return Freedom(True, *bounds, dim.root.__name__, dim.fn(1) - dim.fn(0), dim.fn(0))
    return Freedom(True, *bounds, dim.__name__)


def _by_tensor(model: Any, arguments: Arguments, dynamic_shapes: Any) -> list[Any]:
    args, kwargs = arguments.with_tensors(arguments.tensors, [])
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    if not isinstance(dynamic_shapes, dict | tuple | list):
        kind = type(dynamic_shapes).__name__
        raise InputError(f"dynamic_shapes must be a bool, a dict or a tuple, not {kind}")
    named = _by_name(getattr(model, "forward", model), args, kwargs)
    if not isinstance(dynamic_shapes, dict):
        if len(dynamic_shapes) != len(named):
            raise InputError(f"dynamic_shapes needs an entry for each of {', '.join(named)}")
        dynamic_shapes = dict(zip(named, dynamic_shapes, strict=True))
    if unknown := dynamic_shapes.keys() - named.keys():
        raise InputError(f"dynamic_shapes names {unknown.pop()!r}, which is not an input")
    order = [*(name for name in named if name not in kwargs), *kwargs]
    return [entry for name in order for entry in _entries(named[name], dynamic_shapes.get(name))]


def _by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        given = inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # A built-in, such as torch.matmul, has no signature.
        return {**{f"argument {n}": arg for n, arg in enumerate(args)}, **kwargs}
    except TypeError as error:
        raise InputError(f"the model does not take the example inputs: {error}") from None
    named = given.arguments
    for name, parameter in given.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= named.pop(name, {})
    return named


def _entries(value: Any, shapes: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield shapes
    elif shapes is None or not contents(value)[0]:
        if shapes is not None and Arguments.of((value,), {}).tensors:
            kind = type(value).__name__
            raise InputError(f"dynamic_shapes cannot look into a {kind}; pass True instead")
        yield from (None for _ in Arguments.of((value,), {}).tensors)
    else:
        for key, item in contents(value)[0]:
            try:
                entry = shapes[key]
            except (KeyError, IndexError, TypeError):
                raise InputError(f"dynamic_shapes has no entry for the item {key!r}") from None
            yield from _entries(item, entry)


def _listed(shapes: Shapes) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
