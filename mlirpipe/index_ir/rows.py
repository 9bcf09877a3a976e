"""Finds the axes along which several tensors can be computed a piece at a time."""

from collections.abc import Sequence

from mlirpipe.index_ir.expr import Load
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.tensor import Computed


def shared_rows(group: Sequence[Computed]) -> list[dict[Computed, Axis]]:
    """The axes along which the tensors of `group`, operands first, can be computed piece by piece.

    For each, the axis that stands for it in every tensor: an element of one reads only the
    elements of the others that have the same position along it.
    """
    rows = [{group[-1]: axis} for axis in group[-1].axes]
    members = set(group)
    for reader in reversed(group):
        for load in reader.loads:
            if isinstance(load.tensor, Computed) and load.tensor in members:
                rows = [row for row in rows if _follow(row, row[reader], load, load.tensor)]
    return rows


def _follow(row: dict[Computed, Axis], axis: Axis, load: Load, source: Computed) -> bool:
    dims = [dim for dim, index in enumerate(load.indices) if axis in index.axes]
    if len(dims) != 1 or load.indices[dims[0]].as_axis is not axis:
        return False
    return row.setdefault(source, source.axes[dims[0]]) is source.axes[dims[0]]
