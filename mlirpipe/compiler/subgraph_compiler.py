"""The user's options, and what all the subgraphs of one model share while they are compiled."""

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe.compiler import targets
from mlirpipe.compiler.module import compile_module, split
from mlirpipe.compiler.weights import WeightStore
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.capture import root_module
from mlirpipe.import_.capture.state.buffers import modules_of
from mlirpipe.import_.graph.constants import Snapshot
from mlirpipe.import_.graph.graph import Graph, origin
from mlirpipe.import_.linalg.subgraph import Subgraph
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.selection import scopes_in
from mlirpipe.passes.quantize import set_precisions
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.precisions import Precisions, Quantize
from mlirpipe.scopes import as_patterns, check_patterns, selects

_QUANTIZING = "mlirpipe-quantize"


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    emulate: bool = False
    database: str | PathLike[str] | None = None
    pipeline: Pipeline | None = None
    fallback: bool = True
    exact: bool = False
    quantize: Quantize = None
    """As the user gave it. It is then replaced by its `Precisions`."""
    eager: Sequence[str] = ()
    """Patterns of the scopes whose ops PyTorch runs."""
    waits: bool = True
    """Whether a call waits for the GPU to learn if an index was out of range."""

    def __post_init__(self) -> None:
        if self.pipeline is not None and not isinstance(self.pipeline, Pipeline):
            kind = type(self.pipeline).__name__
            raise InputError(f"pipeline must be a mlirpipe.Pipeline, not {kind}")
        object.__setattr__(self, "quantize", self.precisions)
        object.__setattr__(self, "eager", as_patterns(self.eager, "eager"))
        if self.precisions and self.pipeline and not _quantizes(self.pipeline):
            raise InputError(f"quantize needs the stage '{_QUANTIZING}' in the pipeline")

    @property
    def precisions(self) -> Precisions:
        return Precisions.of(self.quantize)

    def check_patterns(self, model: Any, graph: Graph) -> set[str]:
        """Raise for a pattern that matches neither a module of `model` nor a scope of `graph`.

        Returns all those. A module that this graph does not run counts: another call may run it.
        """
        modules = (prefix.removesuffix(".") for prefix in modules_of(root_module(model)))
        known = {*modules, *(origin(node).scope or "" for node in graph.calls)}
        self.check_scopes(known)
        return known

    def check_scopes(self, known: Collection[str]) -> None:
        self.precisions.check(known)
        check_patterns(self.eager, known)

    def check_linalg(self, module: ir.Module) -> set[str]:
        """As `check_patterns`, for linalg that is given as the model."""
        if self.eager:
            raise InputError("eager is for a PyTorch model: linalg has no ops that PyTorch can run")
        self.check_scopes(known := scopes_in(module.operation))
        return known

    def choice_for(self, scope: str) -> Hashable:
        """All that the options say of one scope."""
        return self.precisions.kind_of(scope), selects(self.eager, [scope])


def _quantizes(pipeline: Pipeline) -> bool:
    inner = (stage.pipeline() for stage in pipeline if hasattr(stage, "pipeline"))
    return _QUANTIZING in pipeline or any(map(_quantizes, inner))


class SubgraphCompiler:
    """Compiles modules of linalg for one target, with one snapshot of the weights."""

    def __init__(self, options: Options, inputs: Sequence[Any]) -> None:
        devices = [item.device for item in inputs if isinstance(item, torch.Tensor)]
        gpu = next((device for device in devices if device.type == "cuda"), None)
        name = options.target
        if name == "auto":
            name = "cpu" if gpu is None else "cuda"
        self.options = options
        self.target = targets.resolve(name, options.emulate, gpu and gpu.index, options.waits)
        if gpu is not None and (name == "cpu" or options.emulate):
            raise InputError(f"this target runs on the CPU, but an input is on {gpu}")
        self.device = gpu or torch.device("cpu")
        self.snapshot = Snapshot()
        self.store = WeightStore(self.snapshot.keys)

    @functools.cached_property
    def shares_layers(self) -> bool:
        """Whether like layers may be lowered as one. A user's own passes are shown every layer."""
        if (pipeline := self.options.pipeline) is None:
            return True
        forming, usual = (
            split(each, self.target)[0] for each in (pipeline, self.target.pipeline())
        )
        return forming == usual

    @functools.cached_property
    def shares_subgraphs(self) -> bool:
        """Whether like subgraphs may be compiled as one. A user's stage may select by scope."""
        return self.options.pipeline in (None, self.target.pipeline())

    def selections(self, scopes: Sequence[str]) -> Hashable:
        """What the options say of each of these scopes."""
        return tuple(map(self.options.choice_for, scopes))

    def marked(self, module: ir.Module) -> ir.Module:
        """`module`, with the options that passes read set as attributes."""
        set_precisions(module, self.options.precisions)
        if self.options.exact:
            for function in functions.entry_points(module):
                function.attributes[attrs.EXACT] = ir.UnitAttr.get(module.context)
        return module

    def compile_subgraph(self, subgraph: Subgraph) -> Any:
        """A `CompiledModule`. A subclass may return anything else that has a `plan`."""
        return compile_module(
            self.marked(subgraph.module),
            subgraph.weights,
            self.target,
            pipeline=self.options.pipeline,
            database=self.options.database,
            store=self.store,
        )
