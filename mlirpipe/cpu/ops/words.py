"""Transform ops that pack narrow weights into 32-bit words: 8 nibbles, 4 bytes or 2 bf16 each.

The layout is [N / 64, K / numbers in a word, 64]. It is the same for every tile, instruction and
batch size, and for an embedding, so that one copy serves them all. Only an instruction that
multiplies matrices has another, in which each of those columns has a pair of words.
"""

from dataclasses import dataclass, replace

from mlirpipe.cpu.machines.dots import DOTS, Dot
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.contraction import Contraction, contractions_along_last_axis
from mlirpipe.index_ir.dtypes import FLOATS
from mlirpipe.index_ir.expr import (
    Apply,
    Constant,
    Expr,
    Load,
    Reduce,
    nodes,
    reduce,
)
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.integers import WORD_BITS, as_i32, with_number
from mlirpipe.index_ir.quantized import (
    as_f32,
    before_rounding,
    is_widened_bf16,
    largest_load,
    scaled_byte,
    unsigned_byte,
)
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.mlir.locations import Origin
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.schedule import operands
from mlirpipe.schedule.transform_ops import graph_rewrite
from mlirpipe.sizes import is_multiple, is_static

PANEL = 64
"""The columns in a panel: four vectors of AVX-512, which is the widest register tile."""
_LINE = 16
"""The words in a cache line. A matrix narrower than a panel is padded only to whole lines."""


@dataclass(frozen=True)
class Code:
    """The narrowest number in an expression from which the rest of it can be computed."""

    expr: Expr
    bits: int
    offset: int = 0
    """Subtracted from the number before it is stored, to make it signed."""
    is_paired: bool = False

    @classmethod
    def around(cls, main: Load | None, element: Expr) -> "Code | None":
        """The code in `element` that is computed from `main` and varies along no other axes."""
        if main is None or main.dtype != "i8":
            return None
        found = [
            cls(node, *field)
            for node in nodes([element])
            if node.axes == main.axes and node.dtype not in ("i1", *FLOATS)
            if main in nodes([node]) and (field := integers.field_for(integers.bounds(node)))
        ]
        return min(reversed(found), key=lambda code: code.bits, default=None)

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    def in_pairs_along(self, k: Axis) -> "Code":
        """For an instruction that multiplies matrices, if `k` has whole pairs of words."""
        return replace(self, is_paired=is_multiple(k.extent, 2 * self.per_word))

    def packed(
        self, outer: list[Axis], column: Axis, over: list[Axis], at: Index, origin: Origin
    ) -> tuple[Computed, Expr]:
        """The tensor of words, and `expr` read back from it at position `at` along `over[-1]`."""
        *others, k = over
        step, within = Axis(ceil_div(k.extent, self.per_word)), Axis(self.per_word)
        position = step.index * self.per_word + within.index
        value = (
            self.expr if self.bits == 16 else with_number("subi", as_i32(self.expr), self.offset)
        )
        value = scalar.rewrite(value, {k: position.clamp(0, k.extent - 1)})
        part = integers.in_place(value, within.index, self.bits)
        part = scalar.select(scalar.inside(position, k.extent), part, Constant(0, "i32"))
        word: Expr = reduce("arith.addi", [within], part, origin)
        width = _width_for(column)
        if self.is_paired:
            pair, half, place = Axis(step.extent // 2), Axis(2), at // self.per_word
            word = scalar.rewrite(word, {step: pair.index * 2 + half.index})
            load = operands.panels_of(word, outer, column, [*others, pair], width, [origin], [half])
            read = scalar.rewrite(load, {pair: place // 2, half: place % 2})
        else:
            load = operands.panels_of(word, outer, column, [*others, step], width, [origin])
            read = scalar.rewrite(load, {step: at // self.per_word})
        field = integers.field_of(read, at, self.bits)
        assert isinstance(load.tensor, Computed)
        if self.bits == 16:
            return load.tensor, field
        field = with_number("addi", field, self.offset)
        if self.expr.dtype != "i32":
            cast = "arith.extsi" if self.expr.dtype == "i64" else "arith.trunci"
            field = scalar.apply(cast, (field,), self.expr.dtype)
        return load.tensor, field


def _width_for(column: Axis) -> int:
    return min(PANEL, round_up(column.extent, _LINE))


@dataclass(frozen=True)
class WordProduct:
    """A contraction whose weights can be packed into words."""

    contraction: Contraction
    code: Code
    k: Axis
    """The axis of the reduction that runs through each word."""
    scale: Expr | None
    """A factor of the weights that is the same along `k`, as a group's scale is."""

    @classmethod
    def of(cls, contraction: Contraction, is_exact: bool) -> "WordProduct | None":
        lhs, rhs, reduction = contraction.lhs, contraction.rhs, contraction.reduction
        if lhs.dtype in ("bf16", "f16") and not is_exact:
            # Rounding each weight to 16 bits would cost more than its product.
            rhs = replace(rhs, element=before_rounding(rhs.element) or rhs.element)
            contraction = replace(contraction, rhs=rhs)
        is_fixed = is_static(ix.extent(rhs.axes)) or rhs.can_be_packed_once
        if reduction.dtype not in ("f32", "i32") or not is_fixed:
            return None
        if reduction.inits[0] is not scalar.zero(reduction.dtype):
            return None
        if getattr((reduction.combining or ("", None))[1], "name", "") == "arith.select":
            return None
        code = Code.around(largest_load(rhs.element), rhs.element)
        if all(is_widened_bf16(side.element) for side in (lhs, rhs)):
            code = Code(rhs.load, 16)
        if code is None or not code.expr.axes.issuperset([*reduction.over, contraction.axes[-1]]):
            return None
        scale = None
        if isinstance(rhs.element, Apply) and rhs.element.name == "arith.mulf":
            scale = rhs.element.operands[1]

        scales = [scale, *(scaled_byte(lhs.element) or ())[1:]]

        def merit(axis: Axis) -> tuple[bool | int, ...]:
            is_whole = axis.extent % code.per_word == 0
            is_scaled = any(each and axis in each.axes for each in scales)
            return not is_scaled, is_whole, lhs.address.stride(axis) == 1, axis.extent

        k = max(reduction.over, key=merit)
        is_apart = scale is not None and k not in scale.axes
        is_apart = is_apart and scale is not None and not scale.axes.isdisjoint(reduction.over)
        return cls(contraction, code, k, scale if is_apart else None)

    @property
    def steps(self) -> Expr:
        """The weight without `scale`."""
        weight = self.contraction.rhs.element
        return weight.children[0] if self.scale else weight

    @property
    def dot_dtype(self) -> str | None:
        """The dtype of the dot instructions that can do these products, or None if none can."""
        lhs, code = self.contraction.lhs, self.code
        if self._dim_of_inputs() is None or lhs.load.children:
            return None
        if code.bits == 16:
            return "bf16" if self.k.extent > 1 else None
        is_bare = code.expr.dtype == "i32" and code.expr in (self.steps, *self.steps.children[:1])
        is_bare &= code.expr is self.steps or getattr(self.steps, "name", "") == "arith.sitofp"
        fits = self.contraction.reduction.dtype == "i32" or self.contraction.k <= 1 << 16
        has_bytes = unsigned_byte(lhs.element) or self.input_scale
        return "i8" if has_bytes and is_bare and fits and not code.offset else None

    @property
    def input_scale(self) -> Expr | None:
        """If the inputs are signed bytes in blocks of whole words along `k`, a block's scale."""
        found, dim, size = (
            scaled_byte(self.contraction.lhs.element),
            self._dim_of_inputs(),
            self.k.extent,
        )
        if not found or dim is None or size % self.code.per_word:
            return None
        load, scale = found
        start = load.indices[dim] - self.k.index
        is_aligned = start % size == ix.constant(0) and load.tensor.shape[dim] % size == 0
        return scale if is_aligned and self.k not in scale.axes else None

    def is_paired_for(self, dot: Dot) -> bool:
        """Pairs are slower to pack, so they are only for weights that are packed once."""
        is_constant = self.contraction.rhs.can_be_packed_once
        return bool(dot.matrix) and is_constant and self.code.in_pairs_along(self.k).is_paired

    def _dim_of_inputs(self) -> int | None:
        """The dim of the inputs along which `k` steps, if there is exactly one."""
        strides = [index.stride(self.k) for index in self.contraction.lhs.load.indices]
        return strides.index(1) if strides.count(0) == len(strides) - 1 and 1 in strides else None

    def packed(
        self, names: "StageNames", is_nested: bool, uses_dots: bool, dot: Dot | None
    ) -> Expr:
        """The contraction's sum, rewritten to read its weights from words."""
        contraction, code, k = self.contraction, self.code, self.k
        *outer, column = (axis for axis in contraction.axes if axis in code.expr.axes)
        reduction, inputs = contraction.reduction, contraction.lhs.element
        groups = [axis for axis in reduction.over if self.scale and axis in self.scale.axes]
        uses_dots = uses_dots and self.dot_dtype is not None
        if uses_dots and dot and self.is_paired_for(dot):
            code = code.in_pairs_along(k)
        rest = [axis for axis in reduction.over if axis not in groups and axis is not k]
        if input_scale := self.input_scale if uses_dots else None:
            groups, rest = [*groups, *rest], []
        # A float beyond a ragged K could be infinite, and give NaN with its weight of zero.
        longer = Axis(round_up(k.extent, code.per_word)) if uses_dots and code.bits < 16 else k
        origin, over = reduction.origin, [*groups, *rest, k]
        words, field = code.packed(outer, column, over, longer.index, origin)
        names.give(words)
        changes = {code.expr if code.bits < 16 else self.steps: field}
        for load in operands.loads_along_sum(
            scalar.replace(contraction.rhs.element, changes), contraction
        ):
            if load.tensor is not words:
                changes[load] = copy = operands.in_panels(load, contraction, _width_for(column))
                names.give(copy.tensor)

        def total(axes: list[Axis], left: Expr, right: Expr) -> Expr:
            kind = "i" if right.dtype == "i32" else "f"
            term = scalar.binary(f"arith.mul{kind}", left, right, origin)
            return reduce(f"arith.add{kind}", axes, term, origin)

        if input_scale:
            inner = as_f32(self._sum_of_block(field, longer, names, dot))
            if self.scale:
                inner = scalar.binary(
                    "arith.mulf", inner, scalar.replace(self.scale, changes), origin
                )
            return total(groups, inner, input_scale)
        if uses_dots:
            load = self._contiguous_inputs(longer, names)
            is_float = code.bits == 16
            inputs = scalar.apply("arith.extf", (load,), "f32") if is_float else as_i32(load, False)
            if dot and not dot.intrinsic:  # It takes only signed bytes, so the inputs lose 128.
                lost = with_number("muli", reduce("arith.addi", [*rest, k], code.expr, origin), 128)
                lost = operands.panels_of(lost, outer, column, groups, _width_for(column), [origin])
                names.give(lost.tensor)
                inner = total([*rest, longer], as_i32(with_number("xori", load, -128)), field)
                inner = scalar.binary("arith.addi", inner, lost, origin)
            else:
                inner = total([*rest, longer], inputs, field)
            inner = inner if reduction.dtype == "i32" else as_f32(inner)
        elif is_nested and self.scale:
            inner = total([*rest, k], inputs, scalar.replace(self.steps, changes))
        else:
            return total(over, inputs, scalar.replace(contraction.rhs.element, changes))
        return total(groups, inner, scalar.replace(self.scale, changes)) if self.scale else inner

    def _sum_of_block(self, weight: Expr, k: Axis, names: "StageNames", dot: Dot | None) -> Expr:
        """The sum of signed inputs times `weight`. Most dot instructions need one unsigned.

        So the weights get an offset, and the sum starts at minus that times the inputs' own sum.
        """
        load, offset = self._contiguous_inputs(k, names), 2 ** (self.code.bits - 1)
        source, origin = load.tensor, self.contraction.reduction.origin
        is_symmetric = self.code.bits == 8 and source.bounds == integers.SYMMETRIC_BYTE
        if dot and (dot.of_signed or (dot.sign and is_symmetric)):
            term = scalar.binary("arith.muli", as_i32(load), weight, origin)
            return reduce("arith.addi", [k], term, origin)

        def correction(at: tuple[Index, ...]) -> Expr:
            within = Axis(k.extent)
            byte = as_i32(source.load_flat(at[0] * k.extent + within.index))
            return with_number("muli", reduce("arith.addi", [within], byte, origin), -offset)

        if (key := (source, k.extent, offset)) not in names.corrections:
            names.corrections[key] = Computed.of([source.size // k.extent], correction, [origin])
            names.give(names.corrections[key])
        start = names.corrections[key].load([(load.address - k.index) // k.extent])
        term = scalar.binary(
            "arith.muli", as_i32(load), with_number("addi", weight, offset), origin
        )
        return Reduce((k,), (start,), reduce("arith.addi", [k], term, origin).updates, origin)

    def _contiguous_inputs(self, longer: Axis, names: "StageNames") -> Load:
        """The load of the inputs along `longer`, which is K rounded up to whole words.

        It reads a copy if K is strided or ragged. Inputs beyond K meet weights of zero.
        """
        load, dim = self.contraction.lhs.load, self._dim_of_inputs()
        indices = [index.substitute({self.k: longer.index}) for index in load.indices]
        source, extra = load.tensor, longer.extent - self.k.extent
        if not extra and load.address.stride(self.k) == 1:
            return source.load(indices)
        assert dim is not None

        def element(at: tuple[Index, ...]) -> Expr:
            inside = [*at[:dim], at[-1].clamp(0, source.shape[dim] - 1), *at[dim:-1]]
            return source.load(inside)

        if (key := (source, dim, extra)) not in names.copies:
            shape = [*source.shape[:dim], *source.shape[dim + 1 :], source.shape[dim] + extra]
            names.copies[key] = Computed.of(shape, element, [self.contraction.reduction.origin])
            names.give(names.copies[key])
        return names.copies[key].load([*indices[:dim], *indices[dim + 1 :], indices[dim]])


class StageNames:
    """Names the stages that are added for one stage."""

    def __init__(self, stage: str) -> None:
        self._stage, self._count = stage, 0
        self.copies: dict[tuple[Tensor, int, int], Computed] = {}
        self.corrections: dict[tuple[Tensor, int, int], Computed] = {}

    def give(self, tensor: Tensor) -> None:
        assert isinstance(tensor, Computed)
        tensor.name, self._count = f"{self._stage}.packed{self._count}", self._count + 1


@graph_rewrite("pack_words")
def pack_words(
    graph: Graph,
    stage: str = "result",
    nest: bool = True,
    dots: bool = False,
    instruction: str = "",
) -> None:
    """Copy a stage's int4, int8 or bf16 weights into words, in stages `<stage>.packed0` and so on.

    With `nest`, a group of weights that share a scale is summed first, and then scaled. With
    `dots`, sums are put in the form that `mlirpipe.multiply_words` has dot instructions for. If
    `instruction` names the one that will be used, signs and layout are those that suit it best.
    """
    dot = next((each for each in DOTS if each.name == instruction), None)
    if instruction and not dot:
        raise CompileError(f"mlirpipe.pack_words knows no instruction '{instruction}'")
    reader, names = operands.tensor_named(graph, stage), StageNames(stage)
    found = (WordProduct.of(each, graph.is_exact) for each in contractions_along_last_axis(reader))
    sums: dict[Expr, Expr] = {
        p.contraction.reduction: p.packed(names, nest, dots, dot) for p in found if p
    }
    reader.body = scalar.replace(reader.body, sums)
