"""Gives each `flex_attention` a table with the state of every block, in place of its `BlockMask`.

A `BlockMask` lists, for each row of blocks, the columns that are partly or wholly visible. All the
layers that use one mask share one table.
"""

from typing import Any

import torch
from torch import fx

from mlirpipe.import_.decompositions.flex_attention import FULL, HIDDEN, PARTIAL
from mlirpipe.import_.graph.graph import (
    FLEX_ATTENTION,
    Graph,
    add_dense_call,
    argument,
    is_call,
    is_item,
    remove_dead_calls,
    spec,
)
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size

aten = torch.ops.aten
_MASK = 4
"""The position among the op's arguments of `BlockMask.as_tuple()`."""
_NO_BLOCKS = 1 << 30
"""The side of a block in a call that has no mask."""


def tabulate_block_masks(graph: Graph) -> None:
    """Leaves each mask as (table, rows of a block, columns of a block, `mask_mod`)."""
    tables: dict[Any, fx.Node | None] = {}
    calls = [node for node in graph.calls if node.target is FLEX_ATTENTION]
    for node in calls:
        *parts, rows, columns, mask_mod = node.args[_MASK]
        if len(parts) == 1:  # The graph has been prepared before.
            continue
        sides = [graph.symbols.example(side) for side in (rows, columns)]
        for side, fixed in zip((rows, columns), sides, strict=True):
            graph.symbols.are_equal(side, fixed)  # Kernels are tiled to fit the blocks.
        lists, width = tuple(parts[2:6]), ceil_div(spec(node.args[1]).shape[-2], sides[1])
        if (key := (lists, width)) not in tables:
            with graph.nodes.inserting_before(node):
                tables[key] = None if min(sides) == _NO_BLOCKS else _table(node, lists, width)
        node.update_arg(_MASK, (tables[key], *sides, mask_mod))
    if calls:
        remove_dead_calls(graph)


def _table(user: fx.Node, lists: tuple[Any, ...], width: Size) -> fx.Node:
    table: Any = HIDDEN
    for state, counts, columns in ((PARTIAL, *lists[:2]), (FULL, *lists[2:])):
        if counts is not None:
            flags = _flags_behind(counts, columns) or _flags(user, counts, columns, width)
            op = aten.where.Scalar if table == HIDDEN else aten.where.ScalarSelf
            table = add_dense_call(user, op, (flags, state, table), spec(flags).shape, torch.int64)
    return add_dense_call(user, aten.to.dtype, (table, torch.int32), spec(table).shape, torch.int32)


def _flags(user: fx.Node, counts: fx.Node, columns: fx.Node, width: Size) -> fx.Node:
    """For each block, whether it is among the first `counts` of its row's `columns`."""
    *rows, most = spec(columns).shape

    def call(op: Any, args: Any, dtype: torch.dtype, *shape: Size) -> fx.Node:
        return add_dense_call(user, op, args, shape, dtype)

    slots = call(aten.arange.default, (most,), torch.int64, most)
    counts = call(aten.unsqueeze.default, (counts, -1), spec(counts).dtype, *rows, 1)
    is_used = call(aten.lt.Tensor, (slots, counts), torch.bool, *rows, most)
    dtype = spec(columns).dtype
    used = call(aten.where.ScalarOther, (is_used, columns, -1), dtype, *rows, most)
    used = call(aten.unsqueeze.default, (used, -2), dtype, *rows, 1, most)
    blocks = call(aten.arange.default, (width,), torch.int64, width)
    blocks = call(aten.unsqueeze.default, (blocks, -1), torch.int64, width, 1)
    is_listed = call(aten.eq.Tensor, (used, blocks), torch.bool, *rows, width, most)
    return call(aten.any.dim, (is_listed, -1), torch.bool, *rows, width)


def _flags_behind(counts: fx.Node, columns: fx.Node) -> fx.Node | None:
    """The flags that a `create_block_mask` in this graph has sorted into these lists."""
    total, order = _before_casts(counts), _before_casts(columns)
    sort = order.args[0] if is_item(order) and order.args[1] == 1 else order
    if total.target is not aten.sum.dim_IntList or not is_call(sort, aten.sort, aten.argsort):
        return None
    is_by_row = list(argument(total, "dim") or ()) == [argument(sort, "dim")] == [-1]
    flags = _before_casts(sort.args[0])
    is_alike = _before_casts(total.args[0]) is flags and spec(flags).dtype == torch.bool
    return flags if is_by_row and is_alike and argument(sort, "descending") else None


def _before_casts(node: fx.Node) -> fx.Node:
    while is_call(node, aten.to, aten._to_copy, aten.clone) and spec(node).dtype != torch.bool:
        node = node.args[0]
    return node
