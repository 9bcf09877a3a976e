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
from torch._dynamo.source import SubclassAttrListSource
from torch._guards import Guard


def guard_wrappers_once(module: fx.GraphModule, frozen: Collection[int]) -> None:
    """Call it while Dynamo compiles `module`. `frozen` are positions among its inputs."""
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


def _is_flattened_alike(builder: GuardBuilder, guard: Guard) -> None:
    expected, seen = copy.deepcopy(builder.get(guard).__tensor_flatten__()), set[int]()

    def check(weight: Any) -> bool:
        if id(weight) not in seen and weight.__tensor_flatten__() == expected:
            seen.add(id(weight))
            weakref.finalize(weight, seen.discard, id(weight))
        return id(weight) in seen

    reason = [f"{guard.name} is quantised as it was"]
    builder.get_guard_manager(guard).add_lambda_guard(check, reason, guard.user_stack)
