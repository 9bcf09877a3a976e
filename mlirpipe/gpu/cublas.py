"""Leaves a matmul to cuBLAS, as a call of an external function that declares its flops."""

import math
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import func

from mlirpipe.errors import CompileError
from mlirpipe.gpu.launches import Host, plain
from mlirpipe.gpu.mapping.contraction import MatrixWork
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.thread import axis_values
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Apply, Expr, Load
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.mlir import builder
from mlirpipe.passes.flops import DECLARED, FLOPS
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size, is_static, parse

SHAPE, STRIDES = "mlirpipe.shape", "mlirpipe.strides"
"""On each argument of the external function: how to see it as a batch of matrices."""
TF32 = "mlirpipe.tf32"
"""On the external function: its f32 operands may be rounded for tensor cores."""


@dataclass(frozen=True)
class _Matrices:
    tensor: Tensor
    shape: list[int]
    strides: list[int]


def _as_matrices(element: Expr, *groups: tuple[Axis, ...]) -> _Matrices | None:
    """`element` as a strided view with one dim for each group of axes, if it is one."""
    merged = [Axis(extent(group)) for group in groups]
    for group, axis in zip(groups, merged, strict=True):
        element = scalar.rewrite(element, axis_values(group, axis.index))
    if not isinstance(element, Load) or element.address.offset or not element.address.is_linear:
        return None
    strides = [element.address.terms.get(axis, 0) for axis in merged]
    shape = [axis.extent for axis in merged]
    return _Matrices(element.tensor, shape, strides) if all(n >= 0 for n in strides) else None


def operands_of(work: MatrixWork) -> list[_Matrices]:
    """The two matrices, or nothing if cuBLAS cannot read them where they are."""
    if len(work.rights) > 1 or work.dtype not in dtypes.FLOATS:
        return []
    left = _as_matrices(work.left.element, work.batch, work.rows, work.left.k_axes)
    right = _as_matrices(work.rights[0].element, work.batch, work.left.k_axes, work.columns)
    if not left or not right or any(isinstance(side.tensor, Computed) for side in (left, right)):
        return []
    return [left, right]


@transform_op("call_cublas", consumes=False)
def call_cublas(kernel: ir.Operation, tf32: bool = False) -> None:
    """Leave a kernel's matmul to cuBLAS, through torch. A launch after it does the epilogue."""
    host = Host(kernel)
    work = MatrixWork.of(host.last)
    if work is None or not (operands := operands_of(work)):
        raise CompileError("cuBLAS needs a matmul of two strided matrices")
    groups = work.batch, work.rows, work.columns
    product = Tensor([axis.extent for group in groups for axis in group], work.dtype)
    element: Expr = product.load(axis.index for group in groups for axis in group)
    wide = work.reductions[0].dtype
    total = element if wide == work.dtype else scalar.apply("arith.extf", (element,), wide)
    epilogue = work.epilogue([total])
    result = _as_matrices(_output(epilogue), *groups) if _is(epilogue.body, element) else None
    launches = [] if result else [plain(epilogue)]
    if result is None:
        host.workspace.append(product)
        result = _as_matrices(element, *groups)
        assert result is not None
    host.finish(launches, first=lambda: _call(kernel, [*operands, result], host.buffers, tf32))


def _output(task: Task) -> Load:
    return task.output.load(ix.delinearize(task.address_at({}), task.output.shape))


def _is(value: Expr, element: Expr) -> bool:
    """Whether `value` is `element`, perhaps widened and narrowed again."""
    match value:
        case Apply("arith.truncf", (Apply("arith.extf", (source,)),), dtype):
            return source is element and dtype == element.dtype
    return value is element


def _call(
    kernel: ir.Operation, views: list[_Matrices], buffers: dict[Tensor, ir.Value], tf32: bool
) -> None:
    operands = [buffers[view.tensor] for view in views]
    signature = ir.FunctionType.get([operand.type for operand in operands], [])
    name = f"{builder.name_of(kernel)}_cublas"
    callee = func.FuncOp(name, signature, visibility="private", ip=ir.InsertionPoint(kernel))
    flops = 2 * math.prod(views[0].shape) * views[1].shape[-1]
    callee.attributes[FLOPS] = (
        builder.integer_attribute(flops) if is_static(flops) else ir.StringAttr.get(str(flops))
    )
    callee.attributes[DECLARED] = ir.UnitAttr.get()
    if tf32 and views[0].tensor.dtype == "f32":
        callee.attributes[TF32] = ir.UnitAttr.get()
    layouts = ({SHAPE: _attribute(v.shape), STRIDES: _attribute(v.strides)} for v in views)
    callee.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, layouts)))
    func.CallOp([], name, operands)


def _attribute(sizes: list[Size]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(sizes) if is_static(*sizes) else ir.StringAttr.get(str(sizes))


def layout_of(marks: ir.DictAttr) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """The shape and the strides of an argument of the external function."""
    shape, strides = (
        tuple(parse(each.value) if isinstance(each, ir.StringAttr) else each)
        for each in (marks[SHAPE], marks[STRIDES])
    )
    return shape, strides
