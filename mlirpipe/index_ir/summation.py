"""Adds up long sums in blocks, since one running total loses accuracy as it grows.

A running total of n terms has an error that grows with n, and stops growing at all once a term is
below its last bit. With blocks that start from zero, and blocks of blocks, it grows with log n.

A ragged edge uses the same blocks as a whole tile, so within one kernel a row's result does not
depend on how many rows come with it.
"""

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf

from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.expr import Reduce
from mlirpipe.mlir import builder
from mlirpipe.sizes import Size

Values = list[ir.Value]

FAN_IN = 32
"""The partial sums that one total adds up. PyTorch's own `sum` uses 16 to 64."""
_LONGEST_EXPECTED = 1 << 21
"""A loop of run-time length gets as many levels of blocks as one of this length."""


def is_float_sum(reduction: Reduce) -> bool:
    combiner, _ = reduction.combining or ("", None)
    return combiner == "arith.addf" and reduction.dtype in dtypes.FLOATS


def block_sizes(trips: Size, smallest: int) -> list[int]:
    """The iterations in a block at each level, outermost first, for a loop of `trips`."""
    sizes, trips = [smallest], trips if isinstance(trips, int) else _LONGEST_EXPECTED
    while trips > 2 * FAN_IN * sizes[0]:
        sizes.insert(0, FAN_IN * sizes[0])
    return sizes


def in_blocks(
    sizes: Sequence[int],
    start: ir.Value,
    end: ir.Value,
    totals: Values,
    is_sum: Sequence[bool],
    loop: Callable[[ir.Value, ir.Value, Values], Values],
) -> Values:
    """Emit `loop(start, end, totals)` as loops over blocks of these `sizes`, outermost first.

    In each block, the accumulators that `is_sum` marks start from zero. Others are carried through.
    """
    if not sizes:
        return loop(start, end, totals)
    blocks = scf.ForOp(start, end, builder.constant(start.type, sizes[0]), totals)
    with ir.InsertionPoint(blocks.body):
        first = blocks.induction_variable
        slots = list(zip(blocks.inner_iter_args, is_sum, strict=True))
        last = builder.binary("arith.minsi", builder.binary("arith.addi", first, sizes[0]), end)
        fresh = [builder.constant(total.type, 0) if sums else total for total, sums in slots]
        partials = in_blocks(sizes[1:], first, last, fresh, is_sum, loop)
        scf.yield_(
            [
                builder.binary("arith.addf", total, partial) if sums else partial
                for (total, sums), partial in zip(slots, partials, strict=True)
            ]
        )
    return list(blocks.results)
