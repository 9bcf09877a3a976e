"""Makes Dynamo look into a frozen tensor subclass once, and not in every call.

Its own guards flatten each such weight twice in Python, which can take longer than the kernels.
"""

import copy
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

_wrappers = WeakIdKeyDictionary()
"""For each tensor inside a frozen subclass, a weak reference to the subclass."""


def knows_dynamos_guards() -> bool:
    """A wrong change to the guards would run a stale graph, so other versions keep their own."""
    return torch.__version__.startswith(("2.13.", "2.14."))


def guard_wrappers_once(module: fx.GraphModule, frozen: Collection[int]) -> None:
    """Call it while Dynamo compiles `module`. `frozen` are positions among its inputs."""
    from torch._dynamo.source import SubclassAttrListSource  # Other versions may lack it.

    inputs = module.graph.find_nodes(op="placeholder")
    sources = {inputs[position]._dynamo_source for position in frozen}
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    name_lists = set(map(SubclassAttrListSource, sources))
    for guard in list(guards):
        source = guard.originating_source
        if guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH and source in sources:
            guards.inner.discard(guard)
            guards.add(source.make_guard(_is_flattened_alike))
        elif isinstance(source, SubclassAttrListSource) and source in name_lists:
            guards.inner.discard(guard)


def wrapper_of(tensor: torch.Tensor) -> torch.Tensor:
    """The weight that holds `tensor`, and whose version counts writes to it. Or else itself."""
    wrapper = _wrappers[tensor]() if tensor in _wrappers else None
    return tensor if wrapper is None else wrapper


def _note_parts(tensor: Any, wrapper: torch.Tensor) -> None:
    for name in tensor.__tensor_flatten__()[0]:
        if is_traceable_wrapper_subclass(part := getattr(tensor, name)):
            _note_parts(part, wrapper)
        else:
            _wrappers[part] = weakref.ref(wrapper)


def _is_flattened_alike(builder: GuardBuilder, guard: Guard) -> None:
    expected, seen = copy.deepcopy(builder.get(guard).__tensor_flatten__()), set[int]()

    def check(weight: Any) -> bool:
        if id(weight) not in seen and weight.__tensor_flatten__() == expected:
            seen.add(id(weight))
            _note_parts(weight, weight)
            weakref.finalize(weight, seen.discard, id(weight))
        return id(weight) in seen

    check(builder.get(guard))
    reason = [f"{guard.name} is quantised as it was"]
    builder.get_guard_manager(guard).add_lambda_guard(check, reason, guard.user_stack)
