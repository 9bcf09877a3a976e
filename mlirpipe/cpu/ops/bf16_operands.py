"""Transform ops that bring an operand of a contraction into bf16, for a dot instruction."""

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.contraction import contractions_along_last_axis
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Reduce
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.quantized import is_widened_bf16
from mlirpipe.index_ir.tensor import Computed, Graph
from mlirpipe.schedule.operands import tensor_named
from mlirpipe.schedule.transform_ops import graph_rewrite


def wide_padding(tensor: Computed) -> dict[Computed, Expr]:
    """The stages that pad bf16 in f32 for a filter in bf16, each with its element in bf16."""
    found = {}
    for each in contractions_along_last_axis(tensor):
        if each.rhs.dtype == "bf16" and isinstance(pad := each.lhs.tensor, Computed):
            match pad.body:
                case Apply("arith.select", (inside, value, Constant(0))) if is_widened_bf16(value):
                    found[pad] = scalar.select(inside, value.children[0], scalar.zero("bf16"))
    return found


@graph_rewrite("pad_in_bf16")
def pad_in_bf16(graph: Graph, stage: str = "result") -> None:
    """Store the padded input of a convolution in bf16, as dot instructions need it, not in f32."""
    reader = tensor_named(graph, stage)
    for pad, element in wide_padding(reader).items():
        narrow = Computed(pad.axes, element, pad.origins)
        narrow.name = pad.name
        loads = [load for load in reader.loads if load.tensor is pad]
        changes: dict[Expr, Expr] = {load: _widened(narrow.load(load.indices)) for load in loads}
        reader.body = scalar.replace(reader.body, changes)


@graph_rewrite("pack_in_bf16")
def pack_in_bf16(graph: Graph, stage: str = "result") -> None:
    """Round a stage's weights to bf16, in new stages `<stage>.operand0` and so on.

    Their layout is [batch, K / 2, N] in words, which `fuse_into_containing_op` can cut into panels.
    So quantised weights can be dequantised for `mlirpipe.multiply_words` just before their use.
    """
    reader = tensor_named(graph, stage)
    for number, contraction in enumerate(contractions_along_last_axis(reader)):
        weight, (*others, k) = contraction.rhs.element, contraction.reduction.over
        if weight.dtype != "f32" or k.extent % 2 != 0:
            raise CompileError("mlirpipe.pack_in_bf16 needs a sum in f32 whose last loop is even")
        step, rounded = (
            Axis(k.extent // 2),
            _widened(scalar.apply("arith.truncf", (weight,), "bf16")),
        )
        word = integers.pair_of_bf16(
            *(scalar.rewrite(rounded, {k: step.index * 2 + n}) for n in (0, 1))
        )
        *outer, last = reader.axes
        order = [axis for axis in (*outer, *others, step, last) if axis in word.axes]
        copy = Computed.over(order, word, [contraction.reduction.origin])
        copy.name = f"{stage}.operand{number}"
        # Fusion follows only linear indices, so the sum gets a loop over the halves of a word.
        half, whole = Axis(2), contraction.reduction
        field = integers.field_of(copy.load(axis.index for axis in order), half.index, 16)
        total = scalar.replace(whole, {weight: field})
        assert isinstance(total, Reduce)
        halves = {k: step.index * 2 + half.index}
        total = scalar.reindex_reduction(total, (*others, step, half), halves)
        reader.body = scalar.replace(reader.body, {whole: total})


def _widened(value: Expr) -> Expr:
    return scalar.apply("arith.extf", (value,), "f32")
