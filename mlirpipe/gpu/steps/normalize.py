"""The transform op `mlirpipe.normalize`."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.gpu.launches import Host, expected
from mlirpipe.gpu.mapping.contraction import MatrixWork, accumulator_dtype, adder, split_k
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.mapping.thread import axis_values
from mlirpipe.gpu.mapping.tiles import Operand
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Accumulator, Expr, Reduce, reduce
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.index_ir.writer import Writer
from mlirpipe.mlir.locations import fused_location
from mlirpipe.schedule.transform_ops import transform_op

RESULT, PRODUCT = "result", "product"
Group = Sequence[Axis]
"""Axes that become one loop."""


@transform_op("normalize", consumes=False)
def normalize(kernel: ir.Operation, form: str, splits: int = 1, depth: int = 1) -> None:
    """Rewrite a kernel so that the loops of one linalg op are those that a GPU schedule tiles.

    The `form` says which loops the stage `result` gets. "flat" is one loop over all elements,
    "rows" one over the rows and one along them, and "whole" one for each dim. With "matmul",
    `result` is the epilogue of a new stage `product`, whose loops are the splits and the batch if
    it has them, M, N and K. Each of the `splits` takes a multiple of `depth` along K, and `result`
    is then flat. An earlier reduction that cannot be part of that op becomes a launch before it.
    """
    host = Host(kernel)
    if form not in ("flat", "rows", "whole", "matmul") or min(splits, depth) < 1:
        raise CompileError('the form is "flat", "rows", "whole" or "matmul", with sizes above 0')
    with host.leaving_the_last() as (task, values), fused_location(host.origins):
        writer = _Writer(values, names_ops=False)
        groups: list[Group] = [task.axes]
        if form == "matmul":
            task = _write_product(
                writer, expected(MatrixWork.of(task), "a contraction"), splits, depth
            )
        if form == "rows":
            rows = expected(RowWork.of(task), "reductions along rows")
            groups = [rows.rows, rows.columns]
        elif form == "whole" or (form == "matmul" and splits == 1):
            groups = [[axis] for axis in task.axes]
        result = _merged(task.body, groups, RESULT, host)
        whole = Computed.of(host.shape, lambda at: _element(task, result, groups, at, host), [])
        host.returns(writer.write([whole])[0])


class _Writer(Writer):
    def __init__(self, values: dict[Tensor, ir.Value], names_ops: bool) -> None:
        super().__init__(values, names_ops)
        self._written: dict[Reduce, tuple[ir.Value, Sequence[Index]]] = {}

    def _reduction(
        self, reduction: Reduce, loops: Sequence[Axis], name: str
    ) -> tuple[ir.Value, Sequence[Index]]:
        """Write each reduction once, though a softmax uses its maximum in its sum and after it."""
        if reduction not in self._written:
            self._written[reduction] = super()._reduction(reduction, loops, name)
        return self._written[reduction]

    def product(self, axes: list[Axis], k: Axis, terms: list[Expr]) -> list[Tensor]:
        """One op that sums each of `terms` along `k`."""
        shape, dtype = [axis.extent for axis in axes], terms[0].dtype
        zeros = self._elementwise(axes, scalar.zero(dtype), PRODUCT)
        zeros.owner.attributes[attrs.PART_OF] = ir.StringAttr.get(PRODUCT)
        updates = [
            scalar.apply(adder(dtype), (Accumulator(slot, dtype), term), dtype)
            for slot, term in enumerate(terms)
        ]
        self.names_ops = True
        op = self._generic(axes, [k], [zeros] * len(terms), updates, PRODUCT).owner
        self.names_ops = False
        op.attributes[attrs.STAGE] = ir.StringAttr.get(PRODUCT)
        products = [Tensor(shape, dtype) for _ in terms]
        self.values.update(zip(products, op.results, strict=True))
        return products


def _position(group: Group) -> Index:
    return ix.linearize([axis.index for axis in group], [axis.extent for axis in group])


def _point(groups: Sequence[Group], indices: Sequence[Index]) -> dict[Axis, Index]:
    pairs = zip(groups, indices, strict=True)
    return {axis: at for group, index in pairs for axis, at in axis_values(group, index).items()}


def _merged(element: Expr, groups: Sequence[Group], name: str, host: Host) -> Computed:
    shape = list(map(extent, groups))
    merged = Computed.of(
        shape, lambda at: scalar.rewrite(element, _point(groups, at)), host.origins
    )
    merged.name = name
    return merged


def _element(
    task: Task, result: Tensor, groups: Sequence[Group], at: Sequence[Index], host: Host
) -> Expr:
    """The kernel's result, whose axes `result` has in another order or grouping."""
    address = ix.linearize(at, host.shape)
    if [axis for group in groups for axis in group] == list(task.axes):
        return result.load_flat(address)
    return scalar.rewrite(result.load(map(_position, groups)), axis_values(task.axes, address))


def _write_product(writer: _Writer, work: MatrixWork, splits: int, depth: int) -> Task:
    """Write the operands as matrices, and their product as one op. Returns the epilogue."""
    steps, _ = split_k(work.sizes[2], depth, splits)
    k = Axis(steps * depth if splits > 1 else work.sizes[2])
    split, batch, row, column = map(Axis, (splits, extent(work.batch), *work.sizes[:2]))
    leading = [axis for axis in (split, batch) if axis.extent != 1]
    wide, origin = accumulator_dtype(work.dtype), work.reductions[0].origin

    def factor(operand: Operand, outer: Axis, name: str) -> Expr:
        point = _point([work.batch, operand.outer], [batch.index, outer.index])
        element = operand.at_k(split.index * k.extent + k.index, point)
        sides = [outer, k] if outer is row else [k, outer]
        axes = [*(axis for axis in leading if axis in element.axes), *sides]
        matrix = Computed.over(axes, element, [origin])
        matrix.name = name
        writer.write([matrix])
        load = matrix.load(axis.index for axis in axes)
        widen = "extf" if load.dtype != "i8" else "extui" if operand.is_unsigned else "extsi"
        return load if load.dtype == wide else scalar.apply(f"arith.{widen}", (load,), wide)

    left, multiply = factor(work.left, row, "left"), adder(wide).replace("add", "mul")
    rights = [factor(right, column, f"right{n}") for n, right in enumerate(work.rights)]
    terms = [scalar.binary(multiply, left, right, origin) for right in rights]
    with origin.location():
        products = writer.product([*leading, row, column], k, terms)
    at = {batch: _position(work.batch), row: _position(work.rows), column: _position(work.columns)}
    indices = [at.get(axis, axis.index) for axis in (*leading, row, column)]
    totals: list[Expr] = [product.load(indices) for product in products]
    if splits > 1:
        totals = [reduce(adder(wide), [split], total, origin) for total in totals]
    return work.epilogue(totals)
