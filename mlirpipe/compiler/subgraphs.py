"""Cuts a graph into subgraphs and compiles each. Ops that the compiler fails on fall back."""

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import fx

from mlirpipe.compiler.module import CompiledModule, main_function
from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.errors import CompileError, InputError, OutOfRangeError
from mlirpipe.import_.failures import cause_of, reraise_interrupt
from mlirpipe.import_.graph.constants import Constants
from mlirpipe.import_.graph.delegation import Delegation
from mlirpipe.import_.graph.graph import (
    Graph,
    is_item,
    origin,
)
from mlirpipe.import_.graph.partition import Partition, Segment
from mlirpipe.import_.graph.updates import targets_by_result
from mlirpipe.import_.linalg.steps import Kinds
from mlirpipe.import_.linalg.subgraph import SubgraphSteps
from mlirpipe.index_ir.repeats import renaming
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.mlir.locations import Origin
from mlirpipe.passes.flops import flops_by_origin
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.sizes import Size, value_of


class _Compiled(NamedTuple):
    """A subgraph's plan, how to call it, and its flops."""

    plan: Plan
    inputs: list[fx.Node]
    sizes: tuple[Size, ...]
    updates: dict[int, int]
    flops: dict[Origin, Size | None]


class _Lowered(NamedTuple):
    module: Any
    """What `compile_subgraph` returned."""
    sizes: tuple[Size, ...]
    flops: dict[Origin, Size | None]
    scopes: list[str]

    def renamed(self, scopes: list[str]) -> "_Lowered":
        """For a subgraph that has these scopes in place of its own."""
        rename = renaming(list(map(Origin, self.scopes)), list(map(Origin, scopes)))
        flops = {rename(place): count for place, count in self.flops.items()}
        return _Lowered(self.module.renamed(rename), self.sizes, flops, scopes)


class Subgraphs:
    def __init__(
        self,
        compiler: SubgraphCompiler,
        graph: Graph,
        constants: Constants,
        delegation: Delegation,
        modules: dict[int, Any],
    ) -> None:
        """`modules` is filled, by the id of each plan."""
        self._compiler, self._options, self._graph = compiler, compiler.options, graph
        self._constants, self._delegation, self._modules = constants, delegation, modules
        self._plans: dict[Any, _Compiled] = {}
        self._kinds, self._twins = Kinds(), dict[Hashable, _Lowered]()
        self.targets: dict[fx.Node, fx.Node] = {}
        """The inputs and buffers that plans write in place, by their new values."""

    def __getitem__(self, segment: Segment) -> _Compiled:
        return self._plans[self._key(segment)]

    def compile_all(self) -> Partition:
        """After a compiler fault its ops fall back, and the graph is split again."""
        while True:
            reasons = self._delegation.reasons
            if reasons and not self._options.fallback:
                nodes = [node for node in sorted(reasons) if node not in self._constants]
                listed = "".join(f"\n  {self._delegation.record(node)}" for node in nodes)
                raise CompileError(f"fallback=False, but PyTorch would have to run:{listed}")
            partition = Partition(self._graph, self._delegation, self._constants)
            self.targets = targets_by_result(self._graph, partition)
            if all(
                self._compile(segment, partition)
                for segment in partition.segments
                if segment.outputs
            ):
                return partition

    def _compile(self, segment: Segment, partition: Partition) -> bool:
        if self._key(segment) in self._plans:
            return True
        try:
            steps = SubgraphSteps(
                segment.compiled,
                segment.outputs,
                self._delegation,
                self._constants,
                None,
                self.targets,
            )
            lowered = self._lowered(steps)
            self._modules[id(lowered.module.plan)] = lowered.module
            self._plans[self._key(segment)] = _Compiled(
                lowered.module.plan, steps.inputs, lowered.sizes, steps.updates, lowered.flops
            )
        except (InputError, OutOfRangeError):
            raise
        except Exception as error:  # No fault of the compiler may stop the model from running.
            reraise_interrupt(error)
            self._blame(segment, partition, error)
            return False
        return True

    def _lowered(self, steps: SubgraphSteps) -> "_Lowered":
        """Where fallbacks or cuts part a model's layers, each is a subgraph like the one before."""
        key, scopes = steps.structure(self._kinds)
        if twin := self._twins.get(key := (key, self._compiler.selections(scopes))):
            return twin.renamed(scopes)
        subgraph = steps.lower(self._compiler.shares_layers)
        flops = {
            place: value_of(count, subgraph.sizes)
            for place, (_, count) in flops_by_origin(main_function(subgraph.module)).items()
        }
        lowered = _Lowered(self._compiler.compile_subgraph(subgraph), subgraph.sizes, flops, scopes)
        if self._compiler.shares_subgraphs and isinstance(lowered.module, CompiledModule):
            self._twins[key] = lowered
        return lowered

    def _blame(self, segment: Segment, partition: Partition, error: Exception) -> None:
        places = getattr(error, "origins", None) or [getattr(error, "origin", None)]
        nodes = sorted(node for node in segment.compiled - partition.views if not is_item(node))
        blamed = [node for node in nodes if origin(node) in places]
        cause = cause_of(error)
        if not isinstance(error, CompileError):
            cause = f"{type(error).__name__}: {cause}"
        place = (
            str(origin(blamed[0])) if blamed else f"the subgraph that ends in {origin(nodes[-1])}"
        )
        # A fault in the user's own pipeline is an error, not a fallback.
        if not self._options.fallback or self._options.pipeline is not None:
            if isinstance(error, PassError):
                raise error  # It has the place already, and the command that repeats it.
            raise CompileError(f"could not compile {place}: {cause}") from error
        warnings.warn(
            f"mlirpipe could not compile {place}, so PyTorch runs it: {cause}", stacklevel=2
        )
        self._delegation.reasons |= dict.fromkeys(blamed or nodes, f"compiler fault: {cause}")

    def _key(self, segment: Segment) -> Any:
        return frozenset(segment.compiled), tuple((n, self.targets.get(n)) for n in segment.outputs)
