"""The names by which passes mark IR for each other, and conversions of types and attributes."""

from torch_mlir import ir

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.expr import Constant
from mlirpipe.index_ir.index import Index, constant
from mlirpipe.mlir import constants

CONSTANT = "mlirpipe.constant"
"""On an argument: it is the same in every call. On a function: so are its results."""
NAME = "mlirpipe.name"
"""On a constant argument: the weight that it stands for."""
KERNEL = "mlirpipe.kernel"
"""On a function that is compiled as one unit."""
REPEATED = "mlirpipe.repeated"
"""On a function that stands for several layers. Passes change it once for all its calls."""
OPAQUE = "mlirpipe.opaque"
"""On a kernel that holds an op with no index expression; it runs as plain loops."""
EXACT = "mlirpipe.exact"
"""On a function, or on a weight: rewrites may change no more than the order of rounding."""
BOUNDS = "mlirpipe.bounds"
"""On an argument of integers: its least and greatest element, read as signed."""
TIED = "mlirpipe.tied"
"""On a kernel: it looks up rows of a bf16 table that is also the weight of a matmul."""
TIED_TO_FLOATS = "mlirpipe.tied_to_floats"
"""On a kernel: it looks up rows of a table of integers by which a matmul multiplies floats."""
FLUSHES = "mlirpipe.flushes_denormals"
"""On a kernel: results below the smallest normal float may be zero, which is far faster."""
SKIP = "mlirpipe.skip"
"""On a function: the names of the rewrites that the graph passes are to leave undone."""
QUANTIZE = "mlirpipe.quantize"
"""On a module: the precisions of its scopes, each spelt `KIND` or `PATTERN=KIND`."""
SCHEDULED = "mlirpipe.scheduled"
"""On a kernel: later schedules leave it alone, and the lowering finishes what is left."""
HAND_WRITTEN = "mlirpipe.hand_written"
"""On a scheduled kernel: the user wrote it so. Its calls may know sizes that its types do not."""
TARGET = "mlirpipe.target"
"""On a module: the CPU level or the GPU architecture that it is compiled for."""
STAGE = "mlirpipe.stage"
"""On the op that yields a tensor of a kernel: its name."""
PART_OF = "mlirpipe.part_of"
"""On a reduction that is computed inside the tensor of that name."""
PREPARED_BY = "mlirpipe.prepared_by"
"""On an argument that a schedule added: the constant kernel that computes it..."""
PREPARED_FROM = "mlirpipe.prepared_from"
"""...from the arguments at these positions."""
IN_BOUNDS = "mlirpipe.in_bounds"
"""On a `tensor.extract` that needs no clamp."""
ADDS = "mlirpipe.adds"
"""On a `tensor.scatter` of floats: it adds each piece to what is there, in any order."""

SIZE = "mlirpipe.size"
"""On an `index` argument: the symbol, such as `s0`, whose value it is."""
SHAPE = "mlirpipe.shape"
"""On an argument or a kernel's result that has a `?`: its shape, in the function's symbols."""
REQUIRES = "mlirpipe.requires"
"""On a function: expressions of its sizes that the caller must keep at 0 or more."""
UPDATES = "mlirpipe.updates"
"""On a result: the position of the argument whose memory it takes over."""

_FLOAT_NAMES = {ir.F16Type: "f16", ir.BF16Type: "bf16", ir.F32Type: "f32", ir.F64Type: "f64"}


class UnreadableError(Exception):
    """The IR has no form as an index expression."""


def dtype_of(element: ir.Type) -> str:
    # Printing a type is slow.
    name = _FLOAT_NAMES.get(type(element)) or str(element)
    if name == "index":
        return "i64"
    if name not in dtypes.BYTES:
        raise UnreadableError(f"the type {name} is not supported")
    return name


def declared_shape(tensor: ir.Type) -> list[int]:
    """The shape of a tensor type that the index IR supports, with a negative size for each `?`."""
    if not isinstance(tensor, ir.RankedTensorType | ir.MemRefType):
        raise UnreadableError(f"{tensor} is not a ranked tensor")
    if getattr(tensor, "encoding", None) is not None:
        raise UnreadableError("tensors with an encoding are not supported")
    if 0 in tensor.shape:
        raise UnreadableError(f"{tensor} has no elements")
    if isinstance(tensor.element_type, ir.IndexType):
        raise UnreadableError("tensors of index are not supported: use i64")
    return list(tensor.shape)


def constant_of(attribute: ir.Attribute, dtype: str) -> Constant:
    value = attribute.value
    if dtype in dtypes.FLOATS:
        return Constant(float(value), dtype)
    return Constant(int(value) & 1 if dtype == "i1" else int(value), dtype)


def inline_resource(constant: ir.Operation) -> None:
    """Make a `dense_resource` constant `dense`: a kernel's text must hold all that it needs."""
    value = constant.attributes["value"]
    if constants.is_resource(value):
        if (dense := constants.inlined(value, value.type)) is None:
            raise UnreadableError("its elements have been elided")
        constant.attributes["value"] = dense


def affine_index(expr: ir.AffineExpr, dims: list[Index], symbols: list[Index]) -> Index:
    if isinstance(expr, ir.AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, ir.AffineSymbolExpr):
        return symbols[expr.position]
    if isinstance(expr, ir.AffineConstantExpr):
        return constant(expr.value)
    left, right = (affine_index(side, dims, symbols) for side in (expr.lhs, expr.rhs))
    if isinstance(expr, ir.AffineAddExpr):
        return left + right
    if isinstance(expr, ir.AffineMulExpr) and not (left.terms and right.terms):
        return right * left.offset if right.terms else left * right.offset
    if right.terms or not right.offset > 0:
        raise UnreadableError(f"{expr} is not affine")
    if isinstance(expr, ir.AffineModExpr):
        return left % right.offset
    if isinstance(expr, ir.AffineCeilDivExpr):
        left += right.offset - 1
    return left // right.offset
