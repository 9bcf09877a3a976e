"""Evaluates a graph with torch. It folds and packs weights, and is the tuner's reference."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch_mlir import ir

from mlirpipe.errors import OutOfRangeError
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, torch_ops
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import (
    CHECK,
    Accumulator,
    Apply,
    Constant,
    Expr,
    Guard,
    Load,
    Position,
    Reduce,
    find,
    outer_nodes,
    outer_reductions,
)
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.integers import WORD_BITS, bounds, field_for
from mlirpipe.index_ir.tensor import Computed, Graph, Literal, Tensor, in_order
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.index_ir.transposing import copy_into
from mlirpipe.mlir import builder, constants

_WHOLE_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "arith.addf": torch.sum,
    "arith.addi": lambda terms, dims: terms.sum(dims, dtype=terms.dtype),  # Not through i64.
    "arith.maximumf": torch.amax,
    "arith.maxsi": torch.amax,
    "arith.minimumf": torch.amin,
    "arith.minsi": torch.amin,
}
_ELEMENTS_PER_THREAD = 1 << 16
"""Of a slab. Its temporaries stay in a core's cache, and torch still gives each thread a share."""


def evaluate(graph: Graph, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results of a graph with no calls. They may be views of `arguments`, in any layout."""
    with _evaluating(graph, arguments, graph.results) as values:
        return [values[result] for result in graph.results]


class SlabEvaluator:
    """Writes a graph's one result into given memory a slab at a time, with small temporaries."""

    def __init__(self, graph: Graph) -> None:
        self._graph, result = graph, graph.results[0]
        while isinstance(result, Computed) and result.reshaped_from:
            result = result.reshaped_from
        self._result = result

    @cached_property
    def cost(self) -> int:
        """About how many elements torch would compute, over all its ops."""
        stages = [each for each in in_order([self._result]) if isinstance(each, Computed)]
        is_copy = len(stages) == 1 and _is_view(_most_panels(stages[0])[2])
        return 0 if is_copy else sum(int(each.size) * _ops(each.body) for each in stages)

    @cached_property
    def _slabs(self) -> "list[_Slab]":
        return list(_slabs(self._result)) if isinstance(self._result, Computed) else []

    def write(self, arguments: Sequence[torch.Tensor], destination: torch.Tensor) -> None:
        """`destination` is contiguous."""
        result, destination = self._result, destination.view(self._result.shape)
        needed = result.operands if self._slabs else [result]
        with _evaluating(self._graph, arguments, needed) as values:
            for place, axes, body in self._slabs:
                copy_into(destination[place], _Evaluator(values, axes).value(body))
            if not self._slabs:
                destination.copy_(values[result])


_Slab = tuple[tuple[slice, ...], list[Axis], Expr]
"""Where it lies, with its own axes and element."""


def _slabs(tensor: Computed) -> Iterator[_Slab]:
    """Indices are simplified for each, so only a slab at a padded edge gathers its elements."""
    terms = (ix.extent(each.over) for each in find(tensor.body, Reduce))
    most = max(1, _ELEMENTS_PER_THREAD * torch.get_num_threads() // int(max(terms, default=1)))
    shape, done = tensor.shape, 0
    if tensor.size <= most or _is_view(tensor.body):
        yield (slice(None),) * len(shape), list(tensor.axes), tensor.body
        return
    # A view has no temporaries, so all panels but a padded one can be a single slab.
    if _is_view((first := _most_panels(tensor))[2]):
        done = first[0][0].stop
        yield first
    steps = [max(1, most // math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0 if dim else done, size, step)]
        for dim, (size, step) in enumerate(zip(shape, steps, strict=True))
    ]
    for place in itertools.product(*cuts):
        yield _slab(tensor, place)


def _slab(tensor: Computed, place: tuple[slice, ...]) -> _Slab:
    axes = [Axis(cut.stop - cut.start) for cut in place]
    indices = [axis.index + cut.start for axis, cut in zip(axes, place, strict=True)]
    return place, axes, tensor.at(indices)


def _most_panels(tensor: Computed) -> _Slab:
    """All but the last along the first dim, unless there is only one."""
    sizes = [max(1, size - (dim == 0)) for dim, size in enumerate(tensor.shape)]
    return _slab(tensor, tuple(slice(0, size) for size in sizes))


def _ops(expr: Expr) -> int:
    """How many ops one element takes."""
    inner = (int(ix.extent(r.over)) * sum(map(_ops, r.updates)) for r in outer_reductions([expr]))
    return len(outer_nodes([expr])) + sum(inner)


def _is_view(expr: Expr) -> bool:
    """Whether evaluating it only gives other strides to a tensor."""
    if isinstance(expr, Reduce) and (field := _whole_field(expr)):
        (within,) = expr.over
        is_cast = isinstance(field, Apply) and field.name == "arith.bitcast"
        load = field.children[0] if is_cast else field
        if not isinstance(load, Load) or BYTES[load.dtype] * within.extent != BYTES["i32"]:
            return False
        return _is_view(load) and load.address.stride(within) == 1
    return isinstance(expr, Load) and _is_strided(expr.address)


def _is_strided(address: Index) -> bool:
    return address.is_linear and min(address.terms.values(), default=0) >= 0


@contextmanager
def _evaluating(
    graph: Graph, arguments: Sequence[torch.Tensor], needed: Sequence[Tensor]
) -> Iterator[dict[Tensor, torch.Tensor]]:
    """The values of `needed` and of all that they come from, in the modes for computing more."""
    values = {
        tensor: value.reshape(tensor.shape).view(DTYPES[tensor.dtype])
        for tensor, value in zip(graph.arguments, arguments, strict=True)
    }
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        for tensor in in_order(needed):
            if isinstance(tensor, Literal):
                values[tensor] = literal_value(tensor)
            elif isinstance(tensor, Computed):
                values[tensor] = (
                    _Evaluator(values, tensor.axes).value(tensor.body).expand(tensor.shape)
                )
        yield values


def literal_value(literal: Literal) -> torch.Tensor:
    elements = literal.elements
    if literal.dtype == "bf16":
        with elements.context, ir.Location.unknown():
            elements = constants.bits_of(elements, builder.tensor_type(literal.shape, "i16"))
    return torch.from_numpy(np.array(elements)).view(DTYPES[literal.dtype]).reshape(literal.shape)


class _Evaluator:
    """Each value has one dim for each of `axes`, of size 1 where it does not depend on it."""

    def __init__(self, tensors: dict[Tensor, torch.Tensor], axes: Sequence[Axis]) -> None:
        self.tensors, self.axes = tensors, list(axes)
        self.known: dict[Expr, torch.Tensor] = {}

    def value(self, expr: Expr) -> torch.Tensor:
        if expr not in self.known:
            self.known[expr] = self._compute(expr)
        return self.known[expr]

    def _compute(self, expr: Expr) -> torch.Tensor:
        match expr:
            case Constant(value, dtype):
                return torch.full([1] * len(self.axes), value, dtype=DTYPES[dtype])
            case Position(index, dtype):
                return self._index(index).to(DTYPES[dtype])
            case Guard(index):
                return self._index(index) >= 0
            case Load():
                return self._load(expr)
            case Reduce():
                return self._reduce(expr)
        assert isinstance(expr, Apply)
        operands = [self.value(operand) for operand in expr.operands]
        if expr.name != CHECK:
            return torch_ops.apply(expr.name, operands, expr.dtype, expr.detail)
        if not operands[0].all():
            raise OutOfRangeError(f"{expr.detail} ({expr.origin})")
        return operands[1]

    def _index(self, index: Index) -> torch.Tensor:
        def leaf(atom: Axis | ix.Datum) -> torch.Tensor:
            if isinstance(atom, ix.Datum):
                return self.value(atom.value)
            return torch.arange(atom.extent).view([-1 if a is atom else 1 for a in self.axes])

        return index.evaluate(leaf) + torch.zeros([1] * len(self.axes), dtype=torch.int64)

    def _load(self, load: Load) -> torch.Tensor:
        source = self.tensors[load.tensor] = self.tensors[load.tensor].contiguous()
        address = load.address
        if not _is_strided(address):
            return source[tuple(map(self._index, load.indices))]
        sizes = [axis.extent if axis in address.terms else 1 for axis in self.axes]
        strides = [address.terms.get(axis, 0) for axis in self.axes]
        return source.as_strided(sizes, strides, source.storage_offset() + address.offset)

    def _reduce(self, reduction: Reduce) -> torch.Tensor:
        combiner, term = reduction.combining or ("", reduction)
        if combiner not in _WHOLE_REDUCTIONS or reduction.dtype == "i1":
            return self._step_by_step(reduction)
        inner, rank = _Evaluator(self.tensors, [*self.axes, *reduction.over]), len(self.axes)
        extents = [-1] * rank + [axis.extent for axis in reduction.over]
        is_product = isinstance(term, Apply) and term.name == combiner.replace("add", "mul")
        if field := _whole_field(reduction):
            return _as_words(inner.value(field).expand(extents))
        if is_product and (combiner == "arith.addf" or _fits_f64(term)):
            dims = list(range(len(extents)))
            left, right = map(inner.value, term.children)
            if not (is_float := left.is_floating_point()):
                left, right = left.double(), right.double()
            total = torch.einsum(
                left.expand(extents), dims, right.expand(extents), dims, dims[:rank]
            )
            total = total if is_float else total.long()
        else:
            terms = inner.value(term).expand(extents)
            total = _WHOLE_REDUCTIONS[combiner](terms, list(range(rank, len(extents))))
        parts = [self.value(reduction.inits[0]), total.to(DTYPES[reduction.dtype])]
        return torch_ops.apply(combiner, parts, reduction.dtype, None)

    def _step_by_step(self, reduction: Reduce) -> torch.Tensor:
        carried = [self.value(init) for init in reduction.inits]
        slots = [Accumulator(slot, init.dtype) for slot, init in enumerate(reduction.inits)]
        for point in itertools.product(*(range(axis.extent) for axis in reduction.over)):
            step = _Evaluator(self.tensors, self.axes)
            step.known.update(zip(slots, carried, strict=True))
            position = dict(zip(reduction.over, map(ix.constant, point), strict=True))
            carried = [step.value(scalar.rewrite(update, position)) for update in reduction.updates]
        return carried[0]


def _whole_field(reduction: Reduce) -> Expr | None:
    """If it only puts two halves or four bytes side by side in a word, the value of each."""
    match reduction.over, reduction.combining:
        case (within,), ("arith.addi", Apply("arith.shli", (masked, Position(shift)), "i32")):
            bits = WORD_BITS // within.extent
            is_from_zero = reduction.inits[0] is scalar.zero("i32")
            if within.extent not in (2, 4) or shift != within.index * bits or not is_from_zero:
                return None
            match masked:
                case Apply("arith.andi", (value, Constant(mask))) if mask == 2**bits - 1:
                    is_widened = isinstance(value, Apply) and value.name == "arith.extsi"
                    is_narrow = is_widened and value.children[0].dtype == f"i{bits}"
                    return value.children[0] if is_narrow else value
    return None


def _as_words(fields: torch.Tensor) -> torch.Tensor:
    """The low bits of the fields along the last dim, as an i32. It is a view if they lie so."""
    count = fields.shape[-1]
    fields = fields.to(DTYPES[f"i{WORD_BITS // count}"])
    *outer, last = fields.stride()
    if last != 1 or any(step % count for step in (*outer, fields.storage_offset())):
        fields = fields.clone(memory_format=torch.contiguous_format)
    return fields.view(torch.int32).squeeze(-1)


def _fits_f64(product: Expr) -> bool:
    """Whether it is a product of bytes, any sum of which an f64 holds exactly."""
    is_integer = isinstance(product, Apply) and product.name == "arith.muli"
    return is_integer and all(field_for(bounds(factor)) for factor in product.children)
