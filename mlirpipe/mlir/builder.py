"""Creates ops at the current insertion point, faster and more briefly than the op classes do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import func, scf

from mlirpipe.mlir.context import body
from mlirpipe.sizes import Size

_FLOATS = {"f16": ir.F16Type, "bf16": ir.BF16Type, "f32": ir.F32Type, "f64": ir.F64Type}


def create(
    name: str, result: ir.Type, operands: Sequence[ir.Value] = (), **attributes: ir.Attribute
) -> ir.Value:
    return ir.Operation.create(name, [result], operands, attributes).result


def element_type(dtype: str) -> ir.Type:
    if dtype in _FLOATS:
        return _FLOATS[dtype].get()
    return ir.IndexType.get() if dtype == "index" else ir.IntegerType.get_signless(int(dtype[1:]))


def tensor_type(shape: Sequence[Size], dtype: str) -> ir.Type:
    return ir.RankedTensorType.get(static_part(shape), element_type(dtype))


def static_part(sizes: Sequence[Size]) -> list[int]:
    """As types and ops list sizes, with a mark for each that is known only at run time."""
    return [n if isinstance(n, int) else ir.ShapedType.get_dynamic_size() for n in sizes]


def like(shaped: ir.Type, dtype: str) -> ir.Type:
    """`dtype`, as a vector of the same shape if `shaped` is one."""
    element = element_type(dtype)
    return (
        ir.VectorType.get(shaped.shape, element) if isinstance(shaped, ir.VectorType) else element
    )


def integer_attribute(value: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def constant(result: ir.Type, value: int | float) -> ir.Value:
    """A scalar constant, or a vector with `value` in every lane."""
    is_vector = isinstance(result, ir.VectorType)
    element = result.element_type if is_vector else result
    kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
    attribute = kind.get(element, value)
    if is_vector:
        attribute = ir.DenseElementsAttr.get_splat(result, attribute)
    return create("arith.constant", result, value=attribute)


def index_constant(value: int) -> ir.Value:
    return constant(ir.IndexType.get(), value)


def binary(name: str, left: ir.Value, right: ir.Value | int | float) -> ir.Value:
    right = right if isinstance(right, ir.Value) else constant(left.type, right)
    return create(name, left.type, [left, right])


def compare(name: str, predicate: int, left: ir.Value, right: ir.Value | int | float) -> ir.Value:
    right = right if isinstance(right, ir.Value) else constant(left.type, right)
    result = like(left.type, "i1")
    return create(name, result, [left, right], predicate=integer_attribute(predicate))


def select(condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return create("arith.select", then.type, [condition, then, otherwise])


def any_lane(condition: ir.Value) -> ir.Value:
    if not isinstance(condition.type, ir.VectorType):
        return condition
    kind = ir.Attribute.parse("#vector.kind<or>")
    return create("vector.reduction", condition.type.element_type, [condition], kind=kind)


@contextmanager
def only_if(condition: ir.Value) -> Iterator[None]:
    """Ops created inside run when `condition` holds."""
    with ir.InsertionPoint(scf.IfOp(condition).then_block):
        yield
        scf.yield_([])


def new_function(name: str, inputs: Sequence[ir.Type], *marks: str) -> ir.Operation:
    """A function with an empty body and no results yet; `finish_function` ends it."""
    function = func.FuncOp(name, (list(inputs), []))
    function.add_entry_block()
    for mark in marks:
        function.attributes[mark] = ir.UnitAttr.get()
    return function.operation


def finish_function(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    block = body(function)
    func.ReturnOp(list(results), ip=ir.InsertionPoint(block))
    signature = ir.FunctionType.get([a.type for a in block.arguments], [r.type for r in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def name_of(symbol: ir.Operation) -> str:
    return symbol.attributes["sym_name"].value
