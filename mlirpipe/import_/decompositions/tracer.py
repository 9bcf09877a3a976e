"""Expands one op of the user's graph into primitives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from mlirpipe.import_.decompositions import BY_NAME, DECOMPOSITIONS, REFUSALS
from mlirpipe.import_.linalg.primitives import (
    Traced,
    Value,
    cast,
    current_symbols,
    dependencies,
    expand,
)
from mlirpipe.import_.linalg.primitives import value_of as current_value
from mlirpipe.import_.sizes.sym_numbers import to_torch
from mlirpipe.import_.sizes.symbols import Symbols, Unsupported

_MAX_DEPTH = 40
_MAX_PRIMITIVES = 20_000


@dataclass(frozen=True)
class Expansion:
    """An op as primitives. All its calls with the same shapes and arguments share one."""

    operands: tuple[Value, ...]
    """In the order that the op's arguments mention tensors."""
    results: tuple[Value | None, ...]

    def needed(self, used: Sequence[int]) -> list[Value]:
        """The values behind the results at the positions `used`."""
        return dependencies([value for index in used if (value := self.results[index])])

    def computes(self, used: Sequence[int]) -> bool:
        return any(value.computes for value in self.needed(used))


def trace(function: Callable[..., Any], args: Any, kwargs: Any, symbols: Symbols) -> Expansion:
    """Expand a call whose tensors are given as `Value`s. Raises `Unsupported` with the reason."""
    operands = []
    current_symbols.set(symbols)

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, torch.device):
            return torch.device("cpu")
        if not isinstance(arg, Value):
            return to_torch(arg, symbols)
        operands.append(arg)
        return Traced(arg)

    # With autograd out of the way, composite ops such as `linear` reach the tracer whole.
    with torch.inference_mode(), torch._C._DisableAutocast(), _Tracer():
        args, kwargs = map_aggregate((args, kwargs), stand_in)
        returned = function(*args, **kwargs)
        tensors = returned if isinstance(returned, tuple | list) else [returned]
        results = tuple(None if tensor is None else current_value(tensor) for tensor in tensors)
    if len(dependencies([value for value in results if value])) > _MAX_PRIMITIVES:
        raise Unsupported(f"it unrolls into more than {_MAX_PRIMITIVES:,} ops")
    return Expansion(tuple(operands), results)


@cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what the in-place `op` writes into its first argument."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    if packet is None or packet is op.overloadpacket:
        return None

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    pure = (overload for overload in overloads if not overload._schema.is_mutable)
    return next((overload for overload in pure if signature(overload) == signature(op)), None)


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself runs `op` by calling other ops."""
    return op._can_decompose()


class _Tracer(TorchDispatchMode):
    """Tries our decomposition of each op, then PyTorch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.stack: list[OpOverload] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # PyTorch defines some ops by a prim, and that prim by the op again.
        if len(self.stack) > _MAX_DEPTH or (op.namespace == "prims" and op in self.stack):
            raise self._no_lowering(self.stack[-1])
        self.stack.append(op)
        try:
            with self:
                result = self._apply(op, args, kwargs or {})
        finally:
            self.stack.pop()
        if op.is_view and not is_composite(op) and isinstance(args[0], Traced):
            for view in result if isinstance(result, tuple | list) else [result]:
                view.writes, view.writes_seen = args[0].writes, args[0].writes_seen
        return result

    def _apply(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if function := DECOMPOSITIONS.get(op) or BY_NAME.get(op.name()):
            return function(*args, **kwargs)
        if op.overloadpacket in REFUSALS:
            raise Unsupported(REFUSALS[op.overloadpacket])
        if op is torch.ops.aten.lstm.input:  # With oneDNN on, it stays one fused op.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return op.decompose(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and not is_composite(op):
            raise Unsupported("it draws from PyTorch's random number generator")
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        if is_composite(op):
            return op.decompose(*args, **kwargs)
        if op.namespace == "prims":
            return op.impl_aten(*args, **kwargs)
        if op in decomposition_table:
            return decomposition_table[op](*args, **kwargs)
        raise self._no_lowering(op)

    def _write(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Traced:
        pure = out_of_place(op)
        if pure is None or not isinstance(args[0], Traced):
            raise self._no_lowering(op)
        target, result = args[0], pure(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            with torch._C._DisableTorchDispatch():
                target.data = Traced(current_value(result))
            target.value = current_value(result)
            return target
        target.value = expand(cast(result, target.dtype), target.shape).value
        target.writes[0] += 1
        target.writes_seen = target.writes[0]
        return target

    def _no_lowering(self, op: OpOverload) -> Unsupported:
        name = op.overloadpacket.__name__
        if name == self.stack[0].overloadpacket.__name__:
            return Unsupported("mlirpipe has no lowering for it")
        return Unsupported(f"it needs {name}, which mlirpipe has no lowering for")
