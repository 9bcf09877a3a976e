"""Reads what Dynamo knows about the graph that it hands a backend. Much of that is private."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import guard_failures
from torch.utils.weak import WeakIdKeyDictionary

from mlirpipe.import_.scopes import ScopeNamer

_STEP = re.compile(r"\['(.*?)'\]|\[(\d+)\]|\.([^.\[]+)")
_TABLES = ("_modules", "_parameters", "_buffers")
_has_breaks = WeakIdKeyDictionary()


def scope_namer(module: fx.GraphModule) -> ScopeNamer:
    """Call it while Dynamo compiles `module`.

    Dynamo spells a path from a variable of the frame, as in `L['self'].layers[0]`, and after a
    graph break that frame may be any submodule's. So each path is followed to its module, which
    is then looked up in the model.
    """
    frame = InstructionTranslator.current_tx()
    variables = {"L": frame.f_locals, "G": frame.f_globals}
    owner = frame.f_locals.get("self")
    model = _compiled_model() or owner
    names = {}
    if isinstance(model, torch.nn.Module):
        names = {id(submodule): name for name, submodule in model.named_modules()}

    stacks = (node.meta.get("nn_module_stack") or {} for node in module.graph.nodes)
    paths = {path for stack in stacks for path, _class in stack.values()}
    known = {path: names.get(id(_follow(path, variables)), plain_path(path)) for path in paths}
    known[""] = names.get(id(owner), "")
    return lambda path: known.get(path, plain_path(path))


def weight_names(module: fx.GraphModule, table: str) -> dict[int, str]:
    """By position, the name of each input that is from `_parameters` or `_buffers`."""
    sources = [
        getattr(node, "_dynamo_source", None) for node in module.graph.find_nodes(op="placeholder")
    ]
    paths = {position: source.name for position, source in enumerate(sources) if source}
    is_weight = re.compile(rf"\.{table}\['[^']*'\]$").search
    return {position: plain_path(path) for position, path in paths.items() if is_weight(path)}


def has_graph_breaks(module: fx.GraphModule) -> Callable[[], bool]:
    """Tells whether this graph, or any other of its model so far, is only a part of a call."""
    frame, model = InstructionTranslator.current_tx(), _compiled_model()
    is_cut = module.compile_subgraph_reason.graph_break
    is_resumed = frame.f_code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    # Dynamo wraps PyTorch's own modules in a function, which holds them as `fn`.
    owners = (frame.f_locals.get("self"), frame.f_locals.get("fn"))
    is_outermost = model is None or any(getattr(o, "__self__", o) is model for o in owners)
    # A function has no model, so its graphs are known only by the code that they were traced from.
    seen = _has_breaks.setdefault(frame.f_code if model is None else model, [False])
    seen[0] |= is_cut or is_resumed or not is_outermost
    return lambda: seen[0]


def recompiles() -> tuple[str, int, str]:
    """The model or function that is being compiled, how often it has been, and why it is again."""
    code = InstructionTranslator.current_tx().f_code
    count = torch._guards.CompileContext.current_compile_id().frame_compile_id + 1
    # There is one for each earlier compile, the latest compile's first.
    failures = guard_failures.get(code, [])[1 - count :] if count > 1 else []
    reason = re.split("[#\n]", failures[0].partition(": ")[2])[0].strip() if failures else ""
    model = _compiled_model()
    name = code.co_qualname if model is None else type(model).__name__
    return name, count, reason or "TORCH_LOGS=recompiles shows what changed"


def reads_strides() -> bool:
    """Whether the code that Dynamo has traced for this graph may have asked for strides."""
    traced = torch._guards.TracingContext.get().traced_code
    own = (code for code in traced if not code.co_filename.startswith(torch.__path__[0]))
    return any("stride" in code.co_names for code in own)


def plain_path(path: str) -> str:
    steps = [step for step in _steps(path) if step not in _TABLES]
    return ".".join(steps[1:] if steps[:1] in (["self"], ["fn"]) else steps)


def _steps(path: str) -> list[str]:
    return ["".join(groups) for groups in _STEP.findall(path)]


def _follow(path: str, variables: dict[str, Any]) -> Any:
    value = variables.get(path[:1])
    for step in _steps(path):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, tuple | list) and step.isdigit():
            value = value[int(step)]
        else:
            value = getattr(value, step, None)
    return value


def _compiled_model() -> torch.nn.Module | None:
    """The module that was passed to `torch.compile`, or else the outermost one being called."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_name in ("__call__", "_wrapped_call_impl"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, OptimizedModule):
                return caller._orig_mod
            outermost = caller if isinstance(caller, torch.nn.Module) else outermost
        frame = frame.f_back
    return outermost
