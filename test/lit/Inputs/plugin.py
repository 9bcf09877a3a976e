"""Passes for the tests of mlirpipe-opt."""

from dataclasses import dataclass, field

from torch_mlir import ir
from torch_mlir.dialects import arith

from mlirpipe import Pipeline, register_pass
from mlirpipe.mlir.context import walk
from mlirpipe.passes.diagnostics import remark, warning
from mlirpipe.passes.locations import LocatedError, origin_of
from mlirpipe.passes.patterns import pattern


@register_pass("tag")
@dataclass(frozen=True)
class Tag:
    """Set an attribute on the op."""

    key: str = field(default="tag", metadata={"help": "the attribute's name"})
    sizes: tuple[int, ...] = ()

    def run(self, op):
        op.attributes[f"test.{self.key}"] = ir.DenseI64ArrayAttr.get(self.sizes)


@register_pass(anchor="func.func")
def tag_functions(function):
    function.attributes["test.function"] = ir.UnitAttr.get()


@register_pass
class TagAndClean:
    def pipeline(self):
        return Pipeline(Tag(), "cse")


@register_pass
@pattern("arith.mulf")
def double_by_adding(op, factor: float = 2.0):
    constant = op.rhs.owner
    if isinstance(constant, arith.ConstantOp) and constant.value.value == factor:
        return arith.addf(op.lhs, op.lhs)
    return None


@register_pass
def complain(root):
    """Give each op that has the attribute `remark`, `warning` or `error` that diagnostic."""
    for op in walk(root):
        if "remark" in op.attributes:
            remark(op, op.attributes["remark"].value)
        if "warning" in op.attributes:
            warning(op, op.attributes["warning"].value)
        if "error" in op.attributes:
            raise LocatedError(op.attributes["error"].value, origin_of(op))


@register_pass
def divide_by_zero(root):
    return 1 // 0


@register_pass
def drop_terminators(root):
    for op in walk(root, "func.return"):
        op.erase()
