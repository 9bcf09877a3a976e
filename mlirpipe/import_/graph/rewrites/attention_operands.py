"""Gives attention the least operands that have the same result.

Models copy keys for each head of a group, turn a mask into a bias, and pass the whole of a cache
that is mostly empty. The rewrites here undo all three.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg

from mlirpipe.import_.decompositions.attention import CUDA_ATTENTION
from mlirpipe.import_.graph.constants import Constants
from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.graph import (
    Graph,
    add_call,
    add_dense_call,
    argument,
    is_call,
    origin,
    remove_dead_calls,
    spec,
)
from mlirpipe.runtime.program.program import Source
from mlirpipe.runtime.torch import training
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, is_static

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_FUSED = aten._scaled_dot_product_flash_attention_for_cpu.default
_FUSED_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.flatten)
_COPIES = (aten.clone, aten.contiguous, aten._to_copy, aten.to)
_WRITES = (aten.index_copy, aten.index_put, aten.scatter, aten.slice_scatter, aten.select_scatter)
_NEGLIGIBLE = 1e30
"""A bias so far below its row's greatest gives a weight of zero, whatever the scores are."""
_SHORT_CACHE = 128
"""Up to this many keys, reading them all costs less than finding out how many are filled."""


def tie_keys_to_values(graph: Graph) -> None:
    """PyTorch traces attention without noting that there are as many values as keys."""
    for node in _attention_calls(graph, *CUDA_ATTENTION, training.ATTENTION):
        keys, values = (spec(argument(node, name)).shape[-2] for name in ("key", "value"))
        if not graph.symbols.depends_on_data(keys - values):
            graph.symbols.are_equal(keys, values)


def fix_heads_for_training(graph: Graph) -> None:
    """Blocked gradients need a static head size, and groups of heads. Dynamo may vary both."""
    for node in graph.calls:
        is_forward = node.target in (_FUSED, training.ATTENTION) and len(node.users) > 1
        if is_forward or node.target in (_FUSED_BACKWARD, training.ATTENTION_BACKWARD):
            query, key = (spec(argument(node, name)).shape for name in ("query", "key"))
            heads = (query[1], key[1]) if query[1] != key[1] else ()
            for size in (query[-1], key[-1], spec(argument(node, "value")).shape[-1], *heads):
                if not graph.symbols.depends_on_data(size):
                    graph.symbols.are_equal(size, graph.symbols.example(size))


def simplify_attention(graph: Graph, reads_masks: bool) -> None:
    """With `reads_masks`, a call counts the keys that its mask shows, and attends only to those."""
    rewriter = _Rewriter(graph, reads_masks)
    changed = [rewriter.rewrite(node) for node in _attention_calls(graph) if _is_plain(node)]
    if any(changed):
        remove_dead_calls(graph)


def simplify_constant_masks(graph: Graph, constants: Constants) -> None:
    """Drop a mask that hides nothing, and spell a causal one as `is_causal`.

    Attention whose mask leaves each query some key is marked `hides_no_row`.
    """

    @functools.cache
    def kind_of(mask: fx.Node, queries: int, keys: int) -> str:
        return _mask_kind(constants.value(mask), queries, keys)

    for node in _attention_calls(graph):
        mask = argument(node, "attn_mask")
        lengths = [spec(operand).shape[-2] for operand in node.args[:2]]
        is_known = mask in constants and mask not in constants.learnt and is_static(*lengths)
        if not is_known or argument(node, "is_causal") or why_eager(node):
            continue
        kind = kind_of(mask, *lengths)
        node.meta["hides_no_row"] = kind == "partial"
        if kind in ("nothing", "causal"):
            names = [formal.name for formal in node.target._schema.arguments]
            given = dict(zip(names[3:], node.args[3:], strict=False)) | node.kwargs
            node.args = node.args[:3]
            node.kwargs = given | {"attn_mask": None, "is_causal": kind == "causal"}


def _mask_kind(mask: torch.Tensor, queries: int, keys: int) -> str:
    is_bool = mask.dtype == torch.bool
    visible = mask if is_bool else mask != -math.inf
    if is_bool or not torch.where(visible, mask, 0).any():
        if visible.all():
            return "nothing"
        if (visible == visible.new_ones(queries, keys).tril()).all():
            return "causal"
    return "partial" if visible.any(-1).all() else "hides rows"


def _attention_calls(graph: Graph, *others: OpOverload) -> list[fx.Node]:
    calls = (node for node in graph.calls if node.target in (_ATTENTION, _FUSED, *others))
    return [node for node in calls if all(map(_is_tensor, node.all_input_nodes))]


def _is_plain(node: fx.Node) -> bool:
    """Whether it has no dropout, and nothing for a backward pass is used."""
    if argument(node, "dropout_p") or why_eager(node):
        return False
    return node.target is _ATTENTION or [user.args[1:] for user in node.users] == [(0,)]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(spec(node), TensorSpec)


class _Rewriter:
    def __init__(self, graph: Graph, reads_masks: bool) -> None:
        self._graph, self._reads_masks = graph, reads_masks
        self._user: fx.Node
        self._firsts: dict[fx.Node, fx.Node] = {}
        self._by_call: dict[Hashable, fx.Node] = {}
        self._filled: dict[fx.Node, tuple[fx.Node, Size]] = {}
        """For each mask, the op that finds how many keys it shows, and that number."""

    def rewrite(self, node: fx.Node) -> bool:
        given = [argument(node, name) for name in ("query", "key", "value", "attn_mask")]
        query, key, value, mask = given
        self._user = node
        is_grouped = node.target is _FUSED or argument(node, "enable_gqa")
        with self._graph.nodes.inserting_before(node):
            if shared := self._shared_heads(query, key, value):
                (key, value), is_grouped = shared, True
            mask = mask and _boolean(mask)
            if mask and self._may_be_partly_filled(key, mask):
                key, value, mask = self._filled_parts(key, value, self._first_like(mask))
        if [query, key, value, mask] == given:
            return False
        options = {name: argument(node, name) for name in ("is_causal", "scale")}
        if node.target is _FUSED:  # It takes no boolean mask.
            node = next(iter(node.users))
            node.meta["origin"] = origin(self._user)
        node.target, node.args = _ATTENTION, (query, key, value, mask)
        node.kwargs = options | {"enable_gqa": bool(is_grouped)}
        if node is not self._user:
            self._graph.nodes.erase_node(self._user)
        return True

    def _shared_heads(self, query: fx.Node, *repeated: fx.Node) -> list[fx.Node] | None:
        """Keys and values with one head for each group, if the model has repeated them."""
        found = [_before_repeating(node) for node in repeated]
        if not (found[0] and found[1]) or len(spec(query).shape) != 4:
            return None
        heads = [spec(node).shape[1] for node in (query, *repeated)]
        if len(set(heads)) > 1 or spec(found[0]).shape[1] != spec(found[1]).shape[1]:
            return None
        return [self._without_copies(node) for node in (found[0], found[1])]

    def _without_copies(self, node: fx.Node) -> fx.Node:
        shape, _, strides, _ = spec(node)
        if len(shape) == 4:
            return node
        kept = spec(node)._replace(shape=shape[:2] + shape[3:], strides=strides[:2] + strides[3:])
        return add_call(self._user, aten.select.int, (node, 2, 0), kept)

    def _may_be_partly_filled(self, key: fx.Node, mask: fx.Node) -> bool:
        keys = spec(key).shape[-2]
        if not self._reads_masks or spec(mask).shape[-1:] != (keys,):
            return False
        if is_static(keys) and keys <= _SHORT_CACHE:
            return False
        while isinstance(key.target, OpOverload) and (key.target.is_view or is_call(key, *_COPIES)):
            key = key.args[0]
        # A model that cuts its cache at a run-time size has left out the empty part itself.
        return is_call(key, *_WRITES) and (is_static(keys) or keys in spec(key).shape)

    def _filled_parts(self, key: fx.Node, value: fx.Node, mask: fx.Node) -> list[fx.Node]:
        if mask not in self._filled:
            symbols, capacity = self._graph.symbols, spec(mask).shape[-1]
            counter = add_call(
                self._user,
                aten._local_scalar_dense.default,
                (self._visible_keys(mask),),
                "it is a size",
            )
            counter.meta["sources"] = [Source(len(symbols.examples), 0)]
            count = symbols.new(min(symbols.example(capacity), _SHORT_CACHE), from_data=True)
            symbols.assume(capacity - count)
            self._filled[mask] = counter, count
        counter, count = self._filled[mask]
        parts = []
        for node, dim in ((key, -2), (value, -2), (mask, -1)):
            shape = list(spec(node).shape)
            shape[dim] = count
            part = spec(node)._replace(shape=tuple(shape))
            parts.append(add_call(self._user, aten.slice.Tensor, (node, dim, 0, count), part))
            parts[-1].meta["after"] = [counter]
        return parts

    def _visible_keys(self, mask: fx.Node) -> fx.Node:
        """How many keys there are up to the last one that any query attends to. At least 1."""
        shape, dtype = spec(mask)[:2]

        def call(op: Any, args: Any, dtype: Any, shape: Any = shape) -> fx.Node:
            return add_dense_call(self._user, op, args, shape, dtype)

        if dtype.is_floating_point:
            # A row that is all `finfo.min` hides nothing, and attends to every key alike.
            wide = torch.promote_types(dtype, torch.float32)
            bias = call(aten.to.dtype, (mask, wide), wide)
            most = call(aten.amax.default, (bias, [-1], True), wide, (*shape[:-1], 1))
            least = call(aten.sub.Tensor, (most, _NEGLIGIBLE), wide, (*shape[:-1], 1))
            is_low = call(aten.lt.Tensor, (bias, least), torch.bool)
            is_infinite = call(aten.eq.Scalar, (bias, -math.inf), torch.bool)
            is_hidden = call(aten.logical_or.default, (is_low, is_infinite), torch.bool)
            mask = call(aten.logical_not.default, (is_hidden,), torch.bool)
        counts = call(aten.arange.start, (1, shape[-1] + 1), torch.int64, shape[-1:])
        shown = call(aten.where.ScalarOther, (mask, counts, 1), torch.int64)
        return call(aten.amax.default, (shown, list(range(len(shape)))), torch.int64, ())

    def _first_like(self, node: fx.Node) -> fx.Node:
        """The first node seen that computes the same, since each layer may make its own mask."""
        needed, pending = set(), [node]
        while pending:
            if (current := pending.pop()) not in needed and current not in self._firsts:
                needed.add(current)
                pending += current.all_input_nodes
        for current in sorted(needed):
            self._firsts[current] = current
            target = current.target
            is_aten = isinstance(target, OpOverload) and target.namespace == "aten"
            if is_aten and torch.Tag.nondeterministic_seeded not in target.tags:
                call = map_arg((current.args, current.kwargs), self._firsts.__getitem__)
                self._firsts[current] = self._by_call.setdefault((target, repr(call)), current)
        return self._firsts[node]


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """What `node` repeats along its heads: [batch, heads, keys, width], or with a 1 after heads."""
    shape = spec(node).shape
    if len(shape) != 4 or not is_static(shape[1]):
        return None
    if node.target is aten.repeat_interleave.self_int and argument(node, "dim") in (1, -3):
        return node.args[0]
    if not is_call(node, *_RESHAPES):
        return None
    node = node.args[0]
    while is_call(node, aten.clone, aten.contiguous):
        node = node.args[0]
    if not is_call(node, aten.expand):
        return None
    source, copies = spec(node.args[0]).shape, spec(node).shape
    if len(copies) != 5 or source != (*copies[:2], 1, *copies[3:]):
        return None
    return node.args[0] if shape == (copies[0], copies[1] * copies[2], *copies[3:]) else None


def is_bias_of_a_condition(mask: fx.Node) -> bool:
    """Whether it is `where(condition, 0, -inf)`."""
    return is_call(mask, aten.where) and [*map(_number, mask.args[1:])] == [0, -math.inf]


def _boolean(mask: fx.Node) -> fx.Node:
    if is_bias_of_a_condition(mask):
        condition = mask.args[0]
        if spec(condition)[:2] == (spec(mask).shape, torch.bool):
            return condition
    return mask


def _number(item: Any) -> Any:
    return item.args[0] if is_call(item, aten.scalar_tensor) else item
