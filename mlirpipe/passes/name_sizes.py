"""Gives symbols to the `?` dims of a function that was written without any."""

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.symbols import data_arguments, size_arguments
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.sizes import Size, divided, symbol, symbols_in, value_of


def name_sizes(function: ir.Operation) -> None:
    """Add the `index` arguments. Dims that the ops need to be equal get the same symbol.

    What else the ops need of the sizes goes into `mlirpipe.requires`.
    """
    dynamic = unnamed_arguments(function)
    if not dynamic or size_arguments(function):
        return
    numbers = iter(range(sum(value.type.rank for value in dynamic)))
    shapes = [[n if n >= 0 else symbol(next(numbers)) for n in v.type.shape] for v in dynamic]
    while True:
        reader = _read(function, dict(zip(dynamic, shapes, strict=True)))
        values = {number: symbol(number) for number in symbols_in(shapes)}
        if not _solve(reader.equal, values):
            break
        shapes = [[value_of(size, values) for size in shape] for shape in shapes]
    renamed = {old: symbol(new) for new, old in enumerate(symbols_in(shapes))}
    gaps = [one - other for one, other in reader.equal]
    margins = dict.fromkeys([*gaps, *(-gap for gap in gaps), *reader.natural])
    if any(margin < 0 for margin in margins):
        raise LocatedError("no sizes fit all the ops of this function", origin_of(function))
    with function.location:
        for value, shape in zip(dynamic, shapes, strict=True):
            text = ir.StringAttr.get(str([value_of(size, renamed) for size in shape]))
            signatures.mark_argument(function, value.arg_number, {attrs.SHAPE: text})
        signatures.append_sizes(function, len(renamed))
        if margins:
            required = [value_of(margin, renamed) for margin in margins]
            function.attributes[attrs.REQUIRES] = ir.StringAttr.get(str(required))


def unnamed_arguments(function: ir.Operation) -> list[ir.BlockArgument]:
    return [
        value
        for value, marks in data_arguments(function)
        if isinstance(value.type, ir.RankedTensorType) and not value.type.has_static_shape
        if attrs.SHAPE not in marks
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
