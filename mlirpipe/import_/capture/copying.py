"""Copies a graph that PyTorch has traced into the form that the import reads."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_nested_int
from torch.fx.node import map_aggregate, map_arg

from mlirpipe.import_.graph.eager import DISABLED
from mlirpipe.import_.graph.graph import (
    Body,
    Graph,
    Nodes,
    Spec,
    Weight,
    add_weight,
    is_item,
    result_specs,
    spec,
    spec_of,
    symbols_of,
)
from mlirpipe.import_.graph.scopes import ScopeNamer, module_stack, origin_of_node
from mlirpipe.import_.sizes.sym_numbers import SYM_TYPES, Formula
from mlirpipe.import_.sizes.symbols import DEPENDS_ON_DATA, Unsupported
from mlirpipe.import_.sizes.traced_sizes import TracedSizes, numbers_in, sources_of
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program.program import Signature
from mlirpipe.runtime.program.structure import flatten
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
_NUMBERS = (int, float, bool)
_SIZE_QUERIES = (aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset)


def is_dynamic(module: fx.GraphModule) -> bool:
    return any(map(_has_symbols, _traced_inputs(module)))


def copy_graph(
    module: fx.GraphModule,
    name_scope: ScopeNamer,
    examples: Sequence[Any] = (),
    *,
    is_fixed: bool = False,
    least: int = 2,
) -> Graph:
    """`examples` has a value for each input, if they are not those that the graph was traced with.

    With `is_fixed` the copy is for their sizes alone. Lower bounds under `least` are not kept.
    """
    sizes = TracedSizes(is_fixed)
    sizes.name_inputs(_traced_inputs(module), examples)
    sizes.copy_guards(least)
    return _Copier(name_scope, sizes).copy(module, examples if is_fixed else ())


class _Copier:
    """Arithmetic on sizes leaves the graph, and its results stand in the arguments of ops."""

    def __init__(self, name_scope: ScopeNamer, sizes: TracedSizes) -> None:
        self._nodes, self._name_scope, self._sizes = Nodes(sizes.symbols), name_scope, sizes
        self._fake_mode: Any = FakeTensorMode() if sizes.is_fixed else None
        self._bound: set[int] = set()
        self._givers: dict[int, fx.Node] = {}
        """For each symbol that depends on data, the last op that computes or checks its value."""

    def copy(self, module: fx.GraphModule, fixed: Sequence[Any] = ()) -> Graph:
        values = fixed or _traced_inputs(module)
        inputs = [self._nodes.placeholder("value") for _ in values]
        int_inputs = {}
        for node, value in zip(inputs, values, strict=True):
            node.meta.update(spec=self._spec(value), origin=Origin())
        for position, node in enumerate(inputs):
            if isinstance(spec(node), TensorSpec):
                sources_of(list(enumerate(spec(node).shape)), position, self._bound)
        known = list[Any](inputs)
        for position, value in enumerate(values):
            if isinstance(value, torch.SymInt) and (size := self._size(value)) is not None:
                sources_of([(None, size)], position, self._bound)
                known[position] = int_inputs[position] = size
            elif fixed and isinstance(value, _NUMBERS):
                known[position] = value
        known = [
            k if numbers_in(k) <= self._bound else n for k, n in zip(known, inputs, strict=True)
        ]
        for node in inputs:
            node.meta["spec"] = self._if_bound(spec(node))
        result = self._inline(module, known)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        return Graph(self._nodes, inputs, outputs, int_inputs=int_inputs)

    def _inline(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                is_inlined = all(map(_is_nested_region, node.users))
                found = operator.attrgetter(node.target)(module)
                is_body = isinstance(found, fx.GraphModule)
                values[node] = None if is_body and is_inlined else self._attribute(found)
            elif node.op == "call_function":
                values[node] = self._call(node, args, kwargs)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            body = _Copier(self._name_scope, self._sizes).copy(value)
            is_single = not isinstance(value.graph.output_node().args[0], tuple | list)
            result = flatten(
                torch.empty(0) if is_single else (torch.empty(0),) * len(body.outputs), [], []
            )
            body.signature = Signature(None, (), result)
            return Body(body)
        if not isinstance(value, torch.Tensor):
            return value
        return add_weight(self._nodes, Weight("", value))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is aten._assert_tensor_metadata.default or _bounds_masked_select(node):
            return None
        if is_item(node) and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if (position := _plain_region(node)) is not None:
            return self._inline(_attribute_of(node.args[position]), args[position + 1 :])
        if _is_nested_region(node):
            return self._inline_region(node, args[2:])
        value = _traced_value(node)
        if self._fake_mode is not None and _has_symbols(value):
            value = self._with_known_sizes(node, args, kwargs)
        if isinstance(value, _NUMBERS):
            return value
        if _only_reads_sizes(node) and (number := self._number(value)) is not None:
            return number
        is_check = node.target is aten._assert_scalar.default
        if is_check and self._holds(args[0], args[1]):
            return None
        copy = self._nodes.call_function(node.target, args, kwargs)
        copy.meta["origin"] = origin_of_node(node, self._name_scope)
        if DISABLED in node.meta.get("custom", ()):
            copy.meta[DISABLED] = True
        number = self._describe(copy, value)
        if is_check and isinstance(args[0], Formula) and args[0].function is operator.ge:
            self._sizes.symbols.assume(args[0].operands[0])
            self._givers |= dict.fromkeys(numbers_in(args[0]) & self._givers.keys(), copy)
        return copy if number is None else number

    def _inline_region(self, node: fx.Node, inputs: Sequence[Any]) -> Any:
        """All the calls of a region share one trace, whose scopes are those of the first."""
        module, outer = _attribute_of(node.args[0]), self._name_scope
        first, own = outer(_path_of_first_call(node, module)), origin_of_node(node, outer).scope

        def name_scope(path: str) -> str:
            scope = outer(path)
            is_inside = first and f"{scope}.".startswith(f"{first}.")
            return f"{own}{scope.removeprefix(first)}" if is_inside else scope

        self._name_scope = name_scope
        result = self._inline(module, inputs)
        self._name_scope = outer
        return result

    def _describe(self, copy: fx.Node, value: Any) -> Any:
        """Note the node's spec and its symbols. If its result is a new size, returns that size."""
        found, number = self._spec(value), None
        if is_item(copy) and type(spec(copy.args[0])) is tuple:
            picked = spec(copy.args[0])[copy.args[1]]
            found = found if picked == DEPENDS_ON_DATA else picked
        copy.meta["spec"] = found
        if not self._sizes.symbols.examples and not _has_symbols(value):
            return None
        sizes: list[tuple[int | None, Any]] = []
        if isinstance(found, TensorSpec):
            sizes = list(enumerate(found.shape))
        elif self._sizes.is_size(value) and (number := self._size(value)) is not None:
            sizes = [(None, number)]
        needed = symbols_of(copy) if self._givers else set()
        copy.meta["after"] = [self._givers[n] for n in sorted(needed & self._givers.keys())]
        copy.meta["sources"] = sources = sources_of(sizes, 0, self._bound)
        self._givers |= {source.symbol: copy for source in sources}
        copy.meta["spec"] = self._if_bound(found)
        if sources or DEPENDS_ON_DATA in result_specs(copy):
            copy.meta["traced"] = value
        return number if sources else None

    def _spec(self, value: Any) -> Spec:
        return spec_of(value, self._sizes)

    def _if_bound(self, found: Spec) -> Spec:
        if type(found) is tuple:
            return tuple(map(self._if_bound, found))
        if isinstance(found, TensorSpec) and not found.is_static:
            return found if numbers_in(*found.shape) <= self._bound else DEPENDS_ON_DATA
        return found

    def _size(self, value: torch.SymInt) -> Any:
        try:
            return (
                self._sizes.size(value) if self._sizes.is_size(value) else self._sizes.number(value)
            )
        except Unsupported:
            return None

    def _number(self, value: Any) -> Any:
        """The traced number in terms of the symbols that are known by now, or else None."""
        try:
            number = self._sizes.number(value) if isinstance(value, SYM_TYPES) else None
        except Unsupported:
            return None
        return number if numbers_in(number) <= self._bound else None

    def _holds(self, condition: Any, text: str) -> bool:
        """Whether a check needs no op: it always passes, or a guard now sees to that."""
        if not isinstance(condition, Formula):
            return condition is True
        symbols, margin = self._sizes.symbols, condition.operands[0]
        if symbols.depends_on_data(margin):
            return symbols.knows(margin)
        return symbols.holds(margin, text)

    def _with_known_sizes(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The node's value now that the inputs' sizes are known, unless it depends on data."""
        value = node.meta["val"]
        given: list[Any] = []
        map_aggregate((args, kwargs), given.append)
        specs = [spec(arg) for arg in given if isinstance(arg, fx.Node)]
        if is_item(node) or free_unbacked_symbols(value) or numbers_in(*given):
            return value
        if any(isinstance(arg, Body) for arg in given):
            return value
        if not all(isinstance(item, TensorSpec) and item.is_static for item in specs):
            return value
        with self._fake_mode:
            args, kwargs = map_arg((args, kwargs), lambda operand: spec(operand).empty())
            return node.target(*args, **kwargs)


def _traced_inputs(module: fx.GraphModule) -> list[Any]:
    return list(map(_traced_value, module.graph.find_nodes(op="placeholder")))


def _traced_value(node: fx.Node) -> Any:
    """The ragged size of a jagged tensor is a `SymInt` but no number, so it only passes through."""
    value = node.meta.get("val")
    return object() if is_nested_int(value) else value


def _attribute_of(node: fx.Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def _path_of_first_call(call: fx.Node, region: fx.GraphModule) -> str:
    """The innermost module that holds all the region's ops and has the caller's class."""
    caller = module_stack(call).values()
    stacks = [
        s.values() for n in region.graph.nodes if n.op != "placeholder" and (s := module_stack(n))
    ]
    shared = [entries[0] for entries in zip(*stacks, strict=False) if len(set(entries)) == 1]
    paths = [path for path, kind in shared if caller and kind == [*caller][-1][1]]
    return paths[-1] if paths else ""


def _is_nested_region(node: fx.Node) -> bool:
    """Whether the node calls a `nested_compile_region` that can be inlined.

    A size that depends on data has one symbol in the shared trace, but a value for each call.
    """
    if node.target is not torch.ops.higher_order.invoke_subgraph:
        return False
    modules = (m for m in _attribute_of(node.args[0]).modules() if isinstance(m, fx.GraphModule))
    return not any(n.meta.get("unbacked_bindings") for m in modules for n in m.graph.nodes)


def _only_reads_sizes(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _SIZE_QUERIES
    return not is_item(node)


def _plain_region(node: fx.Node) -> int | None:
    """The position of the body, if the node only sets the grad mode or turns autocast off."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return 1
    if name == "wrap_with_autocast" and not node.args[2]:
        return 4
    return None


def _has_symbols(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_symbols(item) for item in value)
    return value is not None and isinstance(spec_of(value), str)


def _bounds_masked_select(node: fx.Node) -> bool:
    """Whether this is export's size check on a `masked_select`, which ignores broadcasting."""
    if node.target is not aten._assert_scalar.default:
        return False
    for target in (operator.le, aten.sym_size.int, aten.masked_select.default):
        node = node.args[0]
        if getattr(node, "target", None) is not target:
            return False
    return True
