"""Run-time sizes at the boundary of a function: its `index` arguments, and the shapes in them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from torch_mlir import ir

from mlirpipe import sizes
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body
from mlirpipe.sizes import Floor, Largest, Monomial, Size, Symbol

Marks: TypeAlias = ir.DictAttr | Mapping[str, ir.Attribute]


def argument_attributes(function: ir.Operation) -> list[ir.DictAttr]:
    if "arg_attrs" in function.attributes:
        return list(function.attributes["arg_attrs"])
    return [ir.DictAttr.get({}, function.context)] * len(body(function).arguments)


def result_attributes(function: ir.Operation) -> list[ir.DictAttr]:
    if "res_attrs" in function.attributes:
        return list(function.attributes["res_attrs"])
    count = len(function.attributes["function_type"].value.results)
    return [ir.DictAttr.get({}, function.context)] * count


def size_arguments(function: ir.Operation) -> list[ir.BlockArgument]:
    """The trailing `index` arguments, which hold `s0`, `s1` and so on."""
    if "arg_attrs" not in function.attributes:
        return []
    marked = zip(body(function).arguments, argument_attributes(function), strict=True)
    found = [(value, marks[attrs.SIZE]) for value, marks in marked if attrs.SIZE in marks]
    if found and found[0][0].arg_number + len(found) != len(body(function).arguments):
        raise UnreadableError(f"the arguments marked {attrs.SIZE} must come last")
    for number, (value, name) in enumerate(found):
        if getattr(name, "value", "") != f"s{number}" or not isinstance(value.type, ir.IndexType):
            raise UnreadableError(f'the next {attrs.SIZE} must be "s{number}", on an index')
    return [value for value, _ in found]


def data_arguments(function: ir.Operation) -> list[tuple[ir.BlockArgument, ir.DictAttr]]:
    """The arguments that are not sizes, with their attributes."""
    marked = zip(body(function).arguments, argument_attributes(function), strict=True)
    return [(value, marks) for value, marks in marked if attrs.SIZE not in marks]


def enclosing_function(op: ir.Operation) -> ir.Operation:
    """None for an op that lies in no function."""
    while op is not None and op.name != "func.func":
        op = op.parent
    return op


def marked_shape(kind: ir.Type, marks: Marks) -> list[Size]:
    """The shape of an argument or a result."""
    if kind.has_static_shape:
        return list(kind.shape)
    if attrs.SHAPE not in marks:
        raise UnreadableError(f"the sizes of {kind} have no names: run mlirpipe-fuse first")
    shape = sizes.parse(str(getattr(marks[attrs.SHAPE], "value", "")))
    if not isinstance(shape, list) or len(shape) != kind.rank:
        raise UnreadableError(f"{attrs.SHAPE} = {marks[attrs.SHAPE]} does not fit {kind}")
    return [given if given >= 0 else size for given, size in zip(kind.shape, shape, strict=True)]


def shape_marks(shape: Sequence[Size]) -> dict[str, ir.Attribute]:
    return {} if sizes.is_static(*shape) else {attrs.SHAPE: ir.StringAttr.get(str(list(shape)))}


def own_symbols(used: Sequence[Size]) -> tuple[dict[int, Size], list[Size]]:
    """New symbols for a kernel with these sizes: what each old one becomes, and their values.

    They are numbered as they appear, and a product such as batch * length becomes one symbol if
    its factors never occur apart. So kernels that do the same come out the same.
    """
    monomials = [monomial for size in used for monomial in _monomials(size)]
    together: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number in sizes.symbols_in(*used):
        together[tuple(monomial.count(Symbol(number)) for monomial in monomials)].append(number)
    renamed: dict[int, Size] = {}
    values: list[Size] = []
    for first, *others in together.values():
        renamed |= {first: sizes.symbol(len(values))} | dict.fromkeys(others, 1)
        values.append(sizes.symbol(first))
        for other in others:
            values[-1] *= sizes.symbol(other)
    return renamed, values


def _monomials(size: Size) -> Iterator[Monomial]:
    for monomial in sizes.terms_of(size):
        yield monomial
        for atom in monomial:
            if isinstance(atom, Floor | Largest):
                parts = atom.parts if isinstance(atom, Largest) else (atom.numerator, atom.divisor)
                yield from (inner for part in parts for inner in _monomials(part))


class SizeEmitter:
    """Emits sizes at the current insertion point, from the arguments of the function around it."""

    def __init__(self) -> None:
        self.known: dict[object, ir.Value] = {}

    def size(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return builder.index_constant(size)
        if size not in self.known:
            *others, (monomial, c) = sorted(size.terms.items(), key=str, reverse=True)
            if others:
                last = sizes.Symbolic({monomial: c}) if monomial else c
                self.known[size] = self._binary("arith.addi", size - last, last)
            elif c != 1:
                self.known[size] = self._binary("arith.muli", size // c, c)
            elif len(monomial) > 1:
                parts = (sizes.Symbolic({part: 1}) for part in (monomial[:-1], monomial[-1:]))
                self.known[size] = self._binary("arith.muli", *parts)
            else:
                self.known[size] = self._size_atom(monomial[0])
        return self.known[size]

    def dynamic_part(self, shape: Sequence[Size]) -> list[ir.Value]:
        """The operands that go with `builder.static_part`."""
        return [self.size(size) for size in shape if not isinstance(size, int)]

    def _binary(self, name: str, left: Size, right: Size) -> ir.Value:
        return builder.binary(name, self.size(left), self.size(right))

    def _size_atom(self, atom: sizes.Atom) -> ir.Value:
        if isinstance(atom, Floor):
            return self._binary("arith.floordivsi", atom.numerator, atom.divisor)
        if isinstance(atom, Largest):
            value = self.size(atom.parts[0])
            for part in atom.parts[1:]:
                value = builder.binary("arith.maxsi", value, self.size(part))
            return value
        function = enclosing_function(ir.InsertionPoint.current.block.owner.operation)
        return size_arguments(function)[atom.number]
