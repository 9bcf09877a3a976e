"""Strings a graph's compiled subgraphs together with its fallback ops."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.compiler.subgraphs import Subgraphs
from mlirpipe.import_.graph.aliasing import Views
from mlirpipe.import_.graph.delegation import is_control_flow
from mlirpipe.import_.graph.eager import keep_eager
from mlirpipe.import_.graph.graph import (
    FLEX_ATTENTION,
    Body,
    Graph,
    is_added,
    is_item,
    sources,
    spec,
    weight,
)
from mlirpipe.import_.graph.identity import is_plain
from mlirpipe.import_.graph.layouts import dense_in, memory_order
from mlirpipe.import_.graph.partition import Partition, Segment, is_empty
from mlirpipe.import_.graph.rewrites.preparing import prepare
from mlirpipe.import_.graph.scopes import op_name
from mlirpipe.import_.graph.strided_views import Placement, placed, without_needless_views
from mlirpipe.import_.graph.strides import reads_layout
from mlirpipe.import_.sizes.sym_numbers import Formula
from mlirpipe.import_.sizes.symbols import DEPENDS_ON_DATA
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program.program import (
    CONTROL_FLOW,
    Buffer,
    CallOp,
    Instruction,
    Operator,
    Program,
    Register,
    RunPlan,
    Source,
)
from mlirpipe.runtime.program.summary import OpRecord, Summary
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, value_of

aten = torch.ops.aten


def build_program(graph: Graph, compiler: SubgraphCompiler) -> tuple[Program, list[Any]]:
    """The program, and for each of its plans what `compile_subgraph` returned."""
    modules: dict[int, Any] = {}
    with torch.no_grad(), torch._C._DisableAutocast(), _disable_current_modes():
        program = _Builder(compiler, graph, modules).build()
    program = program if program.plans else replace(program, features=compiler.target.features)
    return program, [modules[id(plan)] for plan in program.plans]


class _Builder:
    def __init__(
        self,
        compiler: SubgraphCompiler,
        graph: Graph,
        modules: dict[int, Any],
        owner: str | None = None,
    ) -> None:
        """`modules` is filled, by the id of each plan. `owner` is the op whose body this is."""
        self._compiler, self._graph, self._modules = compiler, graph, modules
        self._options = compiler.options
        graph.symbols.may_fix = not self._options.fallback
        self._views = Views()
        keep_eager(graph, self._options.eager)
        self._constants, self._delegation = prepare(
            graph,
            compiler.snapshot,
            compiler.device,
            is_for_cpu=compiler.target.name == "cpu",
            exact=self._options.exact,
            is_body=bool(owner),
        )
        if owner and owner not in CONTROL_FLOW:  # It may call its body under vmap.
            refusal = f"it is inside {owner}"
            self._delegation.reasons |= dict.fromkeys(self._delegation.expansions, refusal)
        self._registers = {node: number for number, node in enumerate(graph.inputs)}
        self._numbers = itertools.count(len(graph.inputs))
        self._stored: dict[int, torch.Tensor] = {}
        self._instructions: list[Instruction] = []
        self._places: dict[int, Placement] = {}
        """By register, where that is known. A call with a signature has its strides checked."""
        for number, node in enumerate(graph.inputs if graph.signature else ()):
            self._note_layout(number, spec(node))
        self._has_view_of_input = False
        self._bodies: list[Summary] = []
        self._subgraphs = Subgraphs(compiler, graph, self._constants, self._delegation, modules)

    def build(self) -> Program:
        graph, partition = self._graph, self._subgraphs.compile_all()
        for segment in partition.segments:
            for node in segment.fallbacks:
                self._call(node)
            if segment.outputs:
                self._run_plan(segment)
        outputs = self._outputs()
        # All the new values are taken first: one may be the old value of another's target.
        values = {
            t: self._new_value(t)
            for t, v in graph.writes.items()
            if v not in self._subgraphs.targets
        }
        for target, value in values.items():
            write = graph.rebinds.get(target, aten.copy_.default)
            self._append(write, (self._operand(target), value))
        return replace(
            graph.interface(),
            constants=self._stored,
            instructions=without_needless_views(self._instructions, outputs),
            outputs=outputs,
            summary=self._summary(partition),
            written_inputs=tuple(i for i, node in enumerate(graph.inputs) if node in graph.writes),
            needs_strides=self._needs_strides(partition),
            signature=graph.signature,
        )

    def _run_plan(self, segment: Segment) -> None:
        plan, read, sizes, updates, _ = self._subgraphs[segment]
        inputs = tuple(_buffer(self._operand(node).number, spec(node)) for node in read)
        self._registers |= {node: next(self._numbers) for node in segment.outputs}
        outputs = tuple(
            replace(_buffer(self._registers[node], spec(node)), updates=updates.get(position))
            for position, node in enumerate(segment.outputs)
        )
        self._instructions.append(RunPlan(plan, inputs, outputs, sizes))
        for buffer in outputs:
            if buffer.updates is None:
                self._places[buffer.register] = Placement.whole(buffer)
            elif place := self._places.get(inputs[buffer.updates].register):
                base = replace(place.base, register=buffer.register)
                self._places[buffer.register] = Placement.whole(base)

    def _note_layout(self, register: int, tensor: Any) -> None:
        if isinstance(tensor, TensorSpec):
            self._places[register] = Placement.whole(Buffer(register, tensor.layout))

    def _view(self, node: fx.Node, given: dict[fx.Node, Register]) -> Register | None:
        """The node as a `View`, if it is one of a tensor whose layout is known."""
        op = node.args[0] if is_item(node) else node
        viewed = self._views.viewed(op) if self._delegation.compiles(node) else []
        if (
            not viewed
            or viewed != op.all_input_nodes
            or len(viewed) > 1
            or not isinstance(spec(node), TensorSpec)
        ):
            return None
        source = self._places.get((given.get(viewed[0]) or self._operand(viewed[0])).number)
        value = self._delegation.expansions[op].results[node.args[1] if is_item(node) else 0]
        if not (source and value and (place := placed(value, source))):
            return None
        self._places[number := next(self._numbers)] = place
        self._instructions.append(place.view(number, spec(node)))
        self._has_view_of_input |= place.base.register < len(self._graph.inputs)
        return Register(number)

    def _call(self, node: fx.Node) -> None:
        self._registers[node] = self._call_on(node, {}).number

    def _call_on(self, node: fx.Node, given: dict[fx.Node, Register]) -> Register:
        """Run the node's op outside any plan, with `given` in place of those operands."""
        if view := self._view(node, given):
            return view

        def encode(arg: Any) -> Any:
            if isinstance(arg, Body):
                return self._body(arg.graph, op_name(node.target))
            if isinstance(arg, fx.Node):
                return given.get(arg) or self._operand(arg)
            if isinstance(arg, Formula):
                return self._computed(arg)
            return _operator(arg) if isinstance(arg, OpOverload | HigherOrderOperator) else arg

        # `reshape` is `view` where the strides allow, and still works if they are not as traced.
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        function = aten.reshape.default if is_view else node.target
        args, kwargs = map_aggregate((node.args, node.kwargs), encode)
        record = self._delegation.record(node) if node in self._delegation.reasons else None
        result = self._append(function, args, kwargs, record, sources(node))
        if is_item(node) and is_control_flow(node.args[0]) and isinstance(spec(node), TensorSpec):
            self._places[result.number] = Placement.whole(_buffer(result.number, spec(node)))
        return result

    def _clone(self, node: fx.Node) -> Register:
        copy = self._append(aten.clone.default, (source := self._operand(node),))
        if source.number in self._stored and source.number in self._places:
            self._note_layout(
                copy.number, TensorSpec.of(torch.empty_like(self._stored[source.number]))
            )
        return copy

    def _computed(self, number: Any) -> Any:
        if not isinstance(number, Formula):
            return number
        return self._append(number.function, [*map(self._computed, number.operands)])

    def _body(self, graph: Graph, owner: str) -> Program:
        program = _Builder(self._compiler, graph, self._modules, owner).build()
        self._bodies.append(program.summary)
        if owner == op_name(FLEX_ATTENTION):  # It passes wider types than it traced with.
            return replace(program, inputs=(None,) * len(program.inputs), needs_strides=False)
        return program

    def _append(
        self,
        function: Any,
        args: Any,
        kwargs: Any = (),
        record: OpRecord | None = None,
        gives: Sequence[Source] = (),
    ) -> Register:
        result = next(self._numbers)
        read = tuple(replace(source, register=result) for source in gives)
        self._instructions.append(
            CallOp(_operator(function), tuple(args), dict(kwargs), result, record, read)
        )
        return Register(result)

    def _operand(self, node: fx.Node) -> Register:
        """The register of `node`. Constants, views and empty tensors are made on first use."""
        if node in self._registers:
            return Register(self._registers[node])
        if node in self._constants or weight(node):
            self._registers[node] = number = next(self._numbers)
            self._stored[number] = value = self._constants.held(node)
            if torch.is_tensor(value) and is_plain(value):
                self._note_layout(number, TensorSpec.of(value))
        elif isinstance(spec(node), TensorSpec) and is_empty(node):
            shape, dtype, strides, device = spec(node)
            options = {"dtype": dtype, "device": device}
            made = self._append(aten.empty_strided.default, (list(shape), list(strides)), options)
            self._registers[node] = made.number
        else:
            self._call(node)
        return Register(self._registers[node])

    def _outputs(self) -> tuple[Any, ...]:
        """The caller may write to a result, so none may share the memory of a constant."""
        nodes, copies = self._graph.output_nodes, dict[fx.Node, Register]()
        chains = [self._views.aliased(node) for node in nodes]
        counts = Counter(itertools.chain(*chains))
        # Results that view one constant must view one copy of it, as a write to one shows in all.
        for node in sorted(counts):
            viewed = self._views.viewed(node) if node.op == "call_function" else None
            if viewed and isinstance(node.target, HigherOrderOperator):
                continue
            if viewed and copies.keys() >= set(viewed):
                copies[node] = self._call_on(node, copies)
            elif viewed == [] and counts[node] > 1 and node in self._constants and _is_tensor(node):
                copies[node] = self._clone(node)
        return tuple(
            copies[item] if isinstance(item, fx.Node) and item in copies else self._output(item)
            for item in self._graph.outputs
        )

    def _views_constant(self, node: fx.Node) -> bool:
        return _is_tensor(node) and any(n in self._constants for n in self._views.aliased(node))

    def _output(self, item: Any) -> Any:
        if not isinstance(item, fx.Node):
            return self._computed(item)
        # A later call may write to a buffer.
        memory = (self._subgraphs.targets.get(node, node) for node in self._views.aliased(item))
        if self._views_constant(item) or (_is_tensor(item) and any(map(_is_state, memory))):
            return self._clone(item)
        if item in self._graph.rebinds:
            return self._append(aten.alias.default, (self._operand(item),))
        return self._operand(item)

    def _new_value(self, target: fx.Node) -> Register:
        graph, value = self._graph, self._graph.writes[target]
        if target in graph.rebinds:
            is_copied = self._views_constant(value)
        else:
            is_copied = not self._views.bases(value).isdisjoint(graph.writes)
        if is_copied or value in graph.rebinds:
            keep = aten.clone.default if is_copied else aten.alias.default
            return self._append(keep, (self._operand(value),))
        return self._operand(value)

    def _needs_strides(self, partition: Partition) -> bool:
        called = [node for node in self._registers if node.op == "call_function"]
        if self._graph.needs_strides or self._has_view_of_input or any(map(reads_layout, called)):
            return True
        inputs = set(self._graph.inputs)
        if not inputs.isdisjoint([*self._graph.writes, *self._graph.output_nodes]):
            return True
        return any(
            node in partition.views and inputs & set(node.all_input_nodes) for node in called
        )

    def _summary(self, partition: Partition) -> Summary:
        """A view that only PyTorch makes costs nothing, and is counted on neither side."""
        used = [segment for segment in partition.segments if segment.outputs]
        uncounted = partition.views.difference(*(segment.compiled for segment in used))
        uncounted |= {node for node in self._graph.calls if is_item(node) or is_added(node)}
        nodes = [node for node in self._graph.calls if node not in uncounted]
        flops: dict[Origin, Size | None] = {}
        compiled = [self._subgraphs[segment] for segment in used]
        for each in compiled:
            for place, count in each.flops.items():
                flops[place] = (flops.get(place) or 0) + (count or 0)
        records = [self._delegation.record(node, flops) for node in nodes]
        calls = [
            (next(iter(step.scopes), ""), value_of(step.flops, sizes))
            for plan, _, sizes, *_ in compiled
            for step in plan.steps
            if plan.kernels[step.kernel].library
        ]
        return Summary(
            len(used) + sum(body.num_delegated_subgraphs for body in self._bodies),
            (*records, *(record for body in self._bodies for record in body.records)),
            (*calls, *(call for body in self._bodies for call in body.library_calls)),
            tuple(self._graph.symbols.examples),
        )


def _is_tensor(node: fx.Node) -> bool:
    is_weight = weight(node) is not None
    return is_weight or isinstance(spec(node), TensorSpec) or spec(node) == DEPENDS_ON_DATA


def _is_state(node: fx.Node) -> bool:
    return (item := weight(node)) is not None and item.is_state


def _buffer(register: int, tensor: TensorSpec) -> Buffer:
    """How a plan reads or writes a tensor. One that is not dense is made contiguous."""
    order = memory_order(tensor)
    if order is None or not tensor.is_static:
        tensor = dense_in(tensor, order)
    return Buffer(register, tensor.layout, order)


def _operator(function: Any) -> Operator:
    if isinstance(function, OpOverload | HigherOrderOperator):
        return Operator(op_name(function))
    return Operator(f"{function.__module__}:{function.__qualname__}")
