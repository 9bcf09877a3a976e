"""Decides for each op whether it is compiled, and says why when it is not."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx.node import map_arg

from mlirpipe.import_.decompositions.attention import CUDA_ATTENTION
from mlirpipe.import_.decompositions.contractions import (
    TRANSPOSED_CONVOLUTIONS,
    product_with_shared_matrix,
    with_any_weights,
)
from mlirpipe.import_.decompositions.cuda_only import CELL_GRADIENTS
from mlirpipe.import_.decompositions.flex_attention import flex_attention
from mlirpipe.import_.decompositions.indexing import FEW_UPDATES
from mlirpipe.import_.decompositions.norms import GPU_NORMS
from mlirpipe.import_.decompositions.reductions import CPU_SCANS
from mlirpipe.import_.decompositions.table import DECOMPOSITIONS
from mlirpipe.import_.decompositions.tracer import Expansion, trace
from mlirpipe.import_.decompositions.updates import ATOMIC_SUMS, SCATTERS
from mlirpipe.import_.failures import cause_of, reraise_interrupt
from mlirpipe.import_.graph.constants import Constants
from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.estimates import Estimates, counted_flops
from mlirpipe.import_.graph.graph import (
    FLEX_ATTENTION,
    Graph,
    argument,
    call_key,
    is_added,
    is_complex_view,
    is_item,
    operands,
    origin,
    result_specs,
    sources,
    spec,
    symbols_of,
)
from mlirpipe.import_.graph.replaying import with_bodies_replayed
from mlirpipe.import_.graph.scopes import op_name
from mlirpipe.import_.graph.strides import reads_layout
from mlirpipe.import_.linalg.bodies import BODIES
from mlirpipe.import_.linalg.primitives import Value, aten, cast
from mlirpipe.import_.sizes.symbols import DEPENDS_ON_DATA, Symbols, Unsupported
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.program.program import CONTROL_FLOW
from mlirpipe.runtime.program.summary import OpRecord
from mlirpipe.runtime.torch.functions import kept_by_dropout
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.runtime.torch.training import draw_seeds
from mlirpipe.sizes import Size, typical

_PARTS = (aten.slice.Tensor, aten.select.int, aten.alias.default)
_INSERTS = (aten.slice_scatter.default, aten.select_scatter.default)


class Delegation:
    """An expansion into primitives for each op that can be compiled, and a reason for each other.

    Layers repeat, so each distinct call is expanded once.
    """

    def __init__(
        self,
        graph: Graph,
        constants: Constants,
        device: torch.device | None,
        is_for_cpu: bool,
        exact: bool,
    ) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self.expansions: dict[fx.Node, Expansion] = {}
        self.symbols = graph.symbols
        self.partial_writes = _partial_writes(graph)
        self._constants, self._device, self.is_for_cpu = constants, device, is_for_cpu
        self._exact = exact
        self._known: dict[Hashable, Expansion | str] = {}
        self._estimates = Estimates(graph)
        for node in graph.calls:
            if is_item(node) or (node in constants and node not in constants.learnt):
                continue
            if is_added(node) and sources(node):  # It reads a size, and is no op of the model.
                continue
            if node.target is draw_seeds:  # It only seeds the kernels that do dropout.
                continue
            if is_complex_view(node):  # PyTorch makes that view, which costs nothing.
                continue
            if is_control_flow(node):  # The program runs it, and its bodies are compiled.
                continue
            outcome = why_eager(node) or self._refusal(node) or self._expand(node)
            if isinstance(outcome, Expansion):
                self.expansions[node] = outcome
            elif node not in constants:
                self.reasons[node] = outcome

    def compiles(self, node: fx.Node) -> bool:
        producer = node.args[0] if is_item(node) else node
        return producer in self.expansions and producer not in self.reasons

    def record(self, node: fx.Node, counts: dict[Origin, Size | None] | None = None) -> OpRecord:
        """`counts` are the flops of the linalg, which the first op of each origin takes out."""
        place = origin(node)
        flops: Size | None = 0
        if node not in self._constants and not is_control_flow(node):
            flops = (counts or {}).pop(place, 0) if self.compiles(node) else _fixed_flops(node)
        specs = [*result_specs(node), *map(spec, node.all_input_nodes)]
        sizes = [math.prod(item.shape) for item in specs if isinstance(item, TensorSpec)]
        return OpRecord(
            op=place.op or "",
            scope=place.scope or "",
            source=place.file and f"{place.file}:{place.line}",
            flops=flops,
            elements=self._estimates.work(node)
            if flops is None
            else max(sizes, key=typical, default=0),
            reason=None if node in self._constants else self.reasons.get(node),
        )

    def _refusal(self, node: fx.Node) -> str | None:
        if node.target is FLEX_ATTENTION:
            return self._refusal_of_tensors(node)
        if isinstance(node.target, HigherOrderOperator):
            return "it calls a function of the model in a way of its own"
        if node.target is kept_by_dropout:
            return "its mask is drawn from PyTorch's random number generator"
        if not isinstance(node.target, OpOverload):
            return "it computes a Python value from a tensor's data"
        if sources(node) and isinstance(spec(node), TensorSpec):
            return DEPENDS_ON_DATA
        if self.is_for_cpu and node.target in BODIES and BODIES[node.target].needs_gpu:
            return "its body is written for a GPU, so on the CPU it runs in the emulator"
        if reads_layout(node):
            return "it depends on how its input is laid out in memory"
        if not node.target._schema.returns:
            return "it only checks values, or has some other side effect"
        return self._refusal_of_tensors(node)

    def _refusal_of_tensors(self, node: fx.Node) -> str | None:
        results = [result_specs(node)[index] for index in used_results(node)]
        for item in (*results, *map(spec, node.all_input_nodes)):
            if item is not None and not isinstance(item, TensorSpec):
                return item if isinstance(item, str) else "it takes or returns nested lists"
        read = [spec(item) for item in node.all_input_nodes if item not in self._constants]
        devices = {item.device for item in (*results, *read) if item is not None}
        if self._device is not None and (others := devices - {self._device}):
            return f"it has a tensor on {others.pop()}, and the target takes them on {self._device}"
        return None

    def _expand(self, node: fx.Node) -> Expansion | str:
        function, hints = node.target, {}
        if node.target is FLEX_ATTENTION:
            function = with_bodies_replayed(flex_attention)
        if node.meta.get("hides_no_row"):
            function, hints = DECOMPOSITIONS[node.target], {"may_hide_rows": False}
        # The dispatcher crashes on a result that is left out.
        if node.target in (*CUDA_ATTENTION, *CELL_GRADIENTS):
            function = DECOMPOSITIONS[node.target]
        if node.target is aten.bmm.default and _repeats_one_matrix(spec(node.args[1])):
            function = product_with_shared_matrix
        if _has_transposed_convolution(node) and self._may_be_infinite(argument(node, "weight")):
            function = with_any_weights(function)
        if node.target in SCATTERS and spec(node).shape:
            is_direct = node in self.partial_writes or (self.is_for_cpu and _has_many_places(node))
            function = SCATTERS[node.target] if is_direct else function
        if not self.is_for_cpu and _may_add_atomically(node):
            function = ATOMIC_SUMS[node.target]
        if node.target in (own := CPU_SCANS if self.is_for_cpu else GPU_NORMS):
            function = own[node.target]
        key = (call_key(node), function, bool(hints), tuple(used_results(node)))
        if key not in self._known:
            self._known[key] = _expansion(function, node, hints)
        return self._known[key]

    def _may_be_infinite(self, node: fx.Node) -> bool:
        """Weights that are not constant count as finite, unless results must be exact."""
        if node not in self._constants:
            return self._exact
        return not self._constants.is_finite(node)


def is_control_flow(node: fx.Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and op_name(node.target) in CONTROL_FLOW


def _fixed_flops(node: fx.Node) -> int | None:
    """PyTorch counts those of one call, so where sizes vary they are unknown."""
    return None if any(map(symbols_of, [node, *node.all_input_nodes])) else counted_flops(node)


def used_results(node: fx.Node) -> list[int]:
    return sorted({user.args[1] for user in node.users}) if type(spec(node)) is tuple else [0]


def _partial_writes(graph: Graph) -> set[fx.Node]:
    """The ops that change a part of an input or a buffer which the graph writes back."""
    derived, found = set(graph.writes), set()
    for node in graph.calls if derived else ():
        if node.args and isinstance(node.args[0], fx.Node) and node.args[0] in derived:
            found.update([node] if node.target in SCATTERS or node.target in _INSERTS else [])
            derived.update([node] if node in found or node.target in _PARTS else [])
    return found


def _has_many_places(scatter: fx.Node) -> bool:
    given = argument(scatter, "indices") or argument(scatter, "index")
    indices = [given] if isinstance(given, fx.Node) else given
    return not all(math.prod(spec(index).shape) <= FEW_UPDATES for index in indices if index)


def _may_add_atomically(node: fx.Node) -> bool:
    """The order of atomic additions varies, and so does the rounding of their sum."""
    if node.target not in ATOMIC_SUMS or argument(node, "accumulate") is False:
        return False
    is_repeatable = torch.are_deterministic_algorithms_enabled()
    is_float = spec(node).shape and spec(node).dtype.is_floating_point
    return is_float and not is_repeatable and _has_many_places(node)


def _has_transposed_convolution(node: fx.Node) -> bool:
    if node.target in (aten.convolution.default, aten._convolution.default):
        return argument(node, "transposed")
    if node.target is aten.convolution_backward.default:
        return not argument(node, "transposed")
    return node.target in TRANSPOSED_CONVOLUTIONS


def _repeats_one_matrix(batch: TensorSpec) -> bool:
    return batch.shape[0] == 1 or (batch.shape[0] != 0 and batch.strides[0] == 0)


def _expansion(
    function: Callable[..., Any], node: fx.Node, hints: dict[str, Any]
) -> Expansion | str:
    if any(spec(operand) is None for operand in operands(node)):
        return "one of its operands is not a tensor"
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: Value(*spec(operand)[:2]))

    def rounded(*args: Any, **kwargs: Any) -> Any:
        """Round a norm's float32 statistics to 16 bits on the devices where PyTorch does."""
        returned = function(*args, **kwargs)
        if not isinstance(returned, tuple):
            return returned
        return tuple(map(_narrowed, returned, result_specs(node)))

    try:
        with node.graph.symbols.trial():
            return _conformed(trace(rounded, args, {**kwargs, **hints}, node.graph.symbols), node)
    except Unsupported as refusal:
        return str(refusal)
    except Exception as error:  # PyTorch's decompositions raise what they like on cases they lack.
        reraise_interrupt(error)
        cause = f"{type(error).__name__}: {cause_of(error)}"
        return f"its decomposition fails on these arguments ({cause})"


def _narrowed(result: torch.Tensor | None, expected: Any) -> torch.Tensor | None:
    is_half = isinstance(expected, TensorSpec) and expected.dtype in (torch.float16, torch.bfloat16)
    is_wide = result is not None and result.dtype == torch.float32
    return cast(result, expected.dtype) if is_half and is_wide else result


def _conformed(expansion: Expansion, node: fx.Node) -> Expansion:
    """Check the expansion against the shapes and dtypes that PyTorch says the op returns."""
    specs = result_specs(node)
    for index in used_results(node):
        value, expected = expansion.results[index], specs[index]
        if expected is not None and not (value and _is_like(value, expected, node.graph.symbols)):
            found = value and (value.shape, value.dtype)
            raise Unsupported(f"its decomposition gives {found}, where PyTorch gives {expected}")
    for value in expansion.needed(used_results(node)):
        if value.refusal:
            raise Unsupported(value.refusal)
    return expansion


def _is_like(value: Value, expected: TensorSpec, symbols: Symbols) -> bool:
    if value.dtype != expected.dtype or len(value.shape) != len(expected.shape):
        return False
    if (0 in value.shape) != (0 in expected.shape):
        return False
    return all(map(symbols.are_equal, value.shape, expected.shape))
