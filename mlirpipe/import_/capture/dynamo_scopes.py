"""What a selection by scope needs of Dynamo, which hands over one piece of a model at a time."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from mlirpipe.import_.capture.dynamo import compiled_model
from mlirpipe.import_.graph.scopes import ScopeNamer, origin_of_node

_RESUMED = "torch_dynamo_resume_in"


def all_scopes(module: fx.GraphModule, name_scope: ScopeNamer) -> set[str] | None:
    """The scopes of the whole model, or None if a function's other graphs may have more."""
    frame, model = InstructionTranslator.current_tx(), compiled_model()
    found = {origin_of_node(node, name_scope).scope or "" for node in module.graph.nodes}
    if model is not None:
        return found | {name for name, _ in model.named_modules(remove_duplicate=False)}
    is_a_piece = module.compile_subgraph_reason.graph_break or _RESUMED in frame.f_code.co_name
    return None if is_a_piece else found


def share_only_among_alike(choice_for: Callable[[str], Hashable]) -> None:
    """Keep the graph that Dynamo is compiling from modules whose scopes have other choices.

    After a graph break, it would serve every module of one class.
    """
    model = compiled_model()
    if model is None:
        return
    choices = {
        id(module): [choice_for(scope) for scope, _ in module.named_modules(prefix=name)]
        for name, module in model.named_modules()
    }
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    for name, value in InstructionTranslator.current_tx().f_locals.items():
        if value is not model and id(value) in choices:
            alike = {number for number, each in choices.items() if each == choices[id(value)]}
            guards.add(LocalSource(name).make_guard(_being_among(alike)))


def _being_among(ids: set[int]) -> Callable[[Any, Any], None]:
    def add_guard(builder: Any, guard: Any) -> None:
        reason = [f"{guard.name} is selected as the module that was compiled is"]
        manager = builder.get_guard_manager(guard)
        manager.add_lambda_guard(lambda module: id(module) in ids, reason, guard.user_stack)

    return add_guard
