"""Rewrites the sums of two rows for an instruction that multiplies small matrices.

It does two rows, two columns and two words of K. So it needs weights that lie in pairs of words,
and its accumulator is a square: two columns of one row, then of the other.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.ops.vectorize.dot_steps import DOT, OF_PAIR, products_in
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import (
    Accumulator,
    Apply,
    Expr,
    Load,
    Reduce,
    find,
    outer_nodes,
    outer_reductions,
    reduce,
)
from mlirpipe.index_ir.index import Axis

LANES = 4
SQUARE = "mlirpipe.square_of_products"
"""`Apply(SQUARE, (total, weights, inputs))`. Its detail is the intrinsic."""
ROWS = "mlirpipe.words_of_rows"
"""`Apply(ROWS, words)` is a vector of two words from each of two rows of inputs."""
PAIRS = "mlirpipe.pairs_of_words"
"""`Apply(PAIRS, (load,), detail=n)` is the pairs of words of the load's lanes 2n and 2n + 1."""
ZIP = "mlirpipe.zip_halves"
"""`Apply(ZIP, (a, b), detail=n)` is half n of each. It turns rows into squares, and back."""


class _Row(NamedTuple):
    """A sum of products, or the sum of such blocks, each as a float and times some scales."""

    whole: Reduce
    block: Reduce
    as_float: Expr
    scales: tuple[Expr, ...]

    @classmethod
    def of(cls, whole: Reduce) -> "_Row | None":
        if _suits(whole):
            return cls(whole, whole, whole, ())
        (combiner, term), scales = whole.combining or ("", whole), list[Expr]()
        while isinstance(term, Apply) and term.name == "arith.mulf":
            term, scale = term.operands
            scales.insert(0, scale)
        match term:
            case Apply("arith.subf", (Apply("arith.bitcast", (Reduce() as block,)), excess)):
                is_plain = not (excess.axes or outer_reductions(scales)) and _suits(block)
                is_sum = combiner == "arith.addf" and whole.inits[0] is scalar.zero("f32")
                return cls(whole, block, term, (*scales,)) if is_plain and is_sum else None
        return None

    @property
    def column(self) -> Any:
        """What two rows must have in common."""
        weights = [weights for _, weights in products_in(self.block.updates[0])]
        return self.whole.over, self.block.over, self.block.inits, len(self.scales), *weights


def from_squares(sums: list[Reduce]) -> Iterator[tuple[Expr, Expr]]:
    """Pairs up sums that share their weights, and gives each as the halves of two squares.

    They come column by column, so that a vector of weights soon frees its register.
    """
    columns = defaultdict[Any, list[_Row]](list)
    for row in filter(None, map(_Row.of, sums)):
        columns[row.column].append(row)
    for rows in columns.values():
        for pair in zip(rows[::2], rows[1::2], strict=False):
            squares = tuple(_scaled_square(*pair, half) for half in (0, 1))
            for n, (whole, *_) in enumerate(pair):
                yield whole, Apply(ZIP, squares, whole.dtype, n, whole.origin)


def rearranged_inputs(sums: list[Reduce]) -> dict[tuple[Axis, ...], list[Expr]]:
    """In squares of scaled blocks, the vectors that serve every column, by their loops."""
    found = defaultdict[tuple[Axis, ...], dict[Expr, None]](dict)
    for whole in sums:
        for block in outer_reductions(whole.updates):
            for over, each in ((whole.over, whole), ((*whole.over, *block.over), block)):
                for node in outer_nodes(each.updates):
                    if getattr(node, "name", "") in (ROWS, ZIP) and not lane_of(node.axes):
                        found[over][node] = None
    return {over: list(nodes) for over, nodes in found.items()}


def _pair_in(weights: Expr) -> Apply | None:
    return next((node for node in find(weights, Apply) if node.name == OF_PAIR), None)


def _suits(reduction: Reduce) -> bool:
    lane, products = lane_of(reduction.axes), products_in(reduction.updates[0])
    pair = _pair_in(products[0][1]) if products else None
    if not pair or type(lane) is not Lane or lane.extent != LANES:
        return False
    return find(pair, Load)[-1].address.stride(lane) == 2


def _scaled_square(first: _Row, second: _Row, half: int) -> Reduce:
    """Blocks stay squares while they are scaled and added up."""
    square, origin = _square(first.block, second.block, half), first.whole.origin
    if first.block is first.whole:
        return square
    term = scalar.replace(first.as_float, {first.block: square})
    for scales in zip(first.scales, second.scales, strict=True):
        varies = any(lane_of(scale.axes) for scale in scales)
        scale = Apply(ZIP, scales, "f32", half if varies else 0, origin)
        term = scalar.binary("arith.mulf", term, scale, origin)
    return reduce("arith.addf", first.whole.over, term, origin)


def _square(first: Reduce, second: Reduce, half: int) -> Reduce:
    """Two columns of both rows, which start at one constant."""
    last, dtype, origin = first.updates[0], first.dtype, first.origin
    assert isinstance(last, Apply)
    dot = dots.named(str(last.detail))
    intrinsic = dot.matrix if last.name == DOT else dot.signed_matrix
    rows = products_in(last), products_in(second.updates[0])
    update: Expr = Accumulator(0, dtype)
    for n in range(0, len(rows[0]), 2):
        weights = rows[0][n][1]
        pair = _pair_in(weights)
        assert pair is not None
        weights = scalar.replace(weights, {pair: Apply(PAIRS, pair.operands, "i32", half, origin)})
        words = tuple(word for row in rows for word, _ in row[n : n + 2])
        inputs = Apply(ROWS, words, "i32", None, origin)
        update = Apply(SQUARE, (update, weights, inputs), dtype, intrinsic, origin)
    return Reduce(first.over, first.inits, (update,), origin)
