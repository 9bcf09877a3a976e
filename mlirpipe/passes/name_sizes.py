"""Gives symbols to the `?` dims of a function that was written without any."""

import itertools
from collections.abc import Sequence

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.symbols import data_arguments, marked_shape, shape_marks, size_arguments
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.runtime.program.program import Source
from mlirpipe.sizes import Size, divided, parse, symbol, symbols_in, value_of


def name_sizes(function: ir.Operation) -> None:
    """Add the `index` arguments. Dims that the ops need to be equal get the same symbol.

    What else the ops need of the sizes goes into `mlirpipe.requires`.
    """
    if not lacks_symbols(function):
        return
    with function.location, functions.blaming(function):
        if size_arguments(function) or _declared_shapes(function):
            give_symbols(function)
            return note_requirements(function)
    dynamic = unnamed_arguments(function)
    numbers = iter(range(sum(value.type.rank for value in dynamic)))
    shapes = [[n if n >= 0 else symbol(next(numbers)) for n in v.type.shape] for v in dynamic]
    while True:
        reader = _read(function, dict(zip(dynamic, shapes, strict=True)))
        values = {number: symbol(number) for number in symbols_in(shapes)}
        if not _solve(reader.equal, values):
            break
        shapes = [[value_of(size, values) for size in shape] for shape in shapes]
    renamed = {old: symbol(new) for new, old in enumerate(symbols_in(shapes))}
    margins = _margins(function, reader)
    with function.location:
        for value, shape in zip(dynamic, shapes, strict=True):
            text = ir.StringAttr.get(str([value_of(size, renamed) for size in shape]))
            signatures.mark_argument(function, value.arg_number, {attrs.SHAPE: text})
        signatures.append_sizes(function, len(renamed))
    _require(function, [value_of(margin, renamed) for margin in margins])


def lacks_symbols(function: ir.Operation) -> bool:
    """Whether it has a `?` with no symbol, or symbols with no `index` arguments."""
    with functions.blaming(function):
        is_bare = not size_arguments(function) and _declared_shapes(function)
    return bool(is_bare or unnamed_arguments(function))


def give_symbols(function: ir.Operation) -> None:
    """Keep the shapes that it declares, and give each other `?` a symbol of its own."""
    named = symbols_in(_declared_shapes(function))
    numbers = itertools.count(max(len(size_arguments(function)), max(named, default=-1) + 1))
    for value in unnamed_arguments(function):
        shape = [n if n >= 0 else symbol(next(numbers)) for n in value.type.shape]
        signatures.mark_argument(function, value.arg_number, shape_marks(shape))
    signatures.append_sizes(function, next(numbers))


def note_requirements(function: ir.Operation) -> None:
    """Add to `mlirpipe.requires` what the ops of a function with symbols need of them."""
    _require(function, _margins(function, _read(function, {})))


def requirements(function: ir.Operation) -> list[Size]:
    """Its `mlirpipe.requires`."""
    text = getattr(function.attributes.get(attrs.REQUIRES), "value", "[]")
    margins = found if isinstance(found := parse(str(text)), list) else [found]
    if max(symbols_in(margins), default=-1) >= len(size_arguments(function)):
        message = f"{attrs.REQUIRES} has a symbol that is in no argument's shape"
        raise LocatedError(message, origin_of(function))
    return margins


def size_sources(arguments: Sequence[Tensor], count: int) -> tuple[Source, ...]:
    """For each of `count` symbols, the first dim of an argument from which it can be read."""

    def source(number: int) -> Source:
        for register, argument in enumerate(arguments):
            for dim, size in enumerate(argument.shape):
                scale, offset = divided(size, symbol(number))
                if scale != 0 and isinstance(scale, int) and isinstance(offset, int):
                    return Source(number, register, dim, scale, offset)
        raise InputError(f"no argument has a dim from which s{number} can be read")

    return tuple(map(source, range(count)))


def _declared_shapes(function: ir.Operation) -> list[list[Size]]:
    marked = ((v.type, marks) for v, marks in data_arguments(function) if attrs.SHAPE in marks)
    return [marked_shape(kind, marks) for kind, marks in marked if _is_dynamic_tensor(kind)]


def _is_dynamic_tensor(kind: ir.Type) -> bool:
    return isinstance(kind, ir.RankedTensorType) and not kind.has_static_shape


def _margins(function: ir.Operation, reader: Reader) -> list[Size]:
    gaps = [one - other for one, other in reader.equal]
    margins = [*gaps, *(-gap for gap in gaps), *reader.natural]
    if any(margin < 0 for margin in margins):
        raise LocatedError("no sizes fit all the ops of this function", origin_of(function))
    return margins


def _require(function: ir.Operation, margins: list[Size]) -> None:
    if required := list(dict.fromkeys([*requirements(function), *margins])):
        function.attributes[attrs.REQUIRES] = ir.StringAttr.get(str(required), function.context)


def unnamed_arguments(function: ir.Operation) -> list[ir.BlockArgument]:
    return [
        value
        for value, marks in data_arguments(function)
        if _is_dynamic_tensor(value.type) and attrs.SHAPE not in marks
    ]


def _read(function: ir.Operation, shapes: dict[ir.Value, list[Size]]) -> Reader:
    """Read `function` with these argument shapes, on a copy, as reading may add opaque kernels."""
    copy, reader = function.parent.clone(ip=False), Reader()
    twin = ir.SymbolTable(copy)[function.attributes["sym_name"].value].operation
    for value, shape in shapes.items():
        reader.shapes[body(twin).arguments[value.arg_number]] = list(map(ix.constant, shape))
    functions.read_function(twin, reader=reader)
    return reader


def _solve(equations: list[tuple[Size, Size]], values: dict[int, Size]) -> bool:
    """Write symbols in terms of the others, later ones first. Returns whether any was."""
    solved = False
    for one, other in equations:
        gap = value_of(one - other, values)
        for number in sorted(symbols_in(gap), reverse=True):
            weight, rest = divided(gap, symbol(number))
            if weight in (1, -1) and number not in symbols_in(rest) and -weight * rest >= 1:
                solution = {each: symbol(each) for each in values} | {number: -weight * rest}
                values |= {each: value_of(size, solution) for each, size in values.items()}
                solved = True
                break
    return solved
