"""Reads what Dynamo knows about the graph that it hands a backend. Much of that is private."""

import inspect
import re
from typing import Any

import torch
from torch import fx
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import guard_failures
from torch.utils.weak import WeakIdKeyDictionary

from mlirpipe.import_.graph.scopes import ScopeNamer

_STEP = re.compile(r"\['(.*?)'\]|\[(\d+)\]|\.([^.\[]+)")
_TABLES = ("_modules", "_parameters", "_buffers")
_compiles = WeakIdKeyDictionary()
"""For each model or function, by Dynamo's number for a frame, the ids of its compiles."""
_ADVICE = {
    r"tensor '(.+)' size mismatch at index (\d+)\. expected (\d+), actual (\d+)": (
        r"dimension \2 of \1 went from \3 to \4; pass dynamic=True to torch.compile, which still"
        " compiles sizes of 0 and 1 apart"
    ),
    r"tensor '(.+)' (rank|dtype|stride|requires_grad) mismatch": (
        r"the \2 of \1 has changed; keep it the same in every call"
    ),
    r"tensor '(.+)' dispatch key set mismatch": (
        r"\1 is on another device, or only some calls make it under inference_mode"
    ),
    r"GLOBAL_STATE changed: (.+)": r"torch's \1 has changed; keep it the same in every call",
    r"___check_(?:type|obj)_id\((.+), \d+\)": (
        r"\1 is another object, or of another class; pass the same one in every call"
    ),
    r"len\((.+)\) == (\d+)$": r"the length of \1 is no longer \2; pad it, or pass one tensor",
    r"([^ ]+) (?:==|is) (.+)": (
        r"\1 is no longer \2; Dynamo compiles for each value, so pass a tensor if it takes many"
    ),
}
"""By the pattern of a guard's failure."""


def scope_namer(module: fx.GraphModule) -> ScopeNamer:
    """Call it while Dynamo compiles `module`.

    Dynamo spells a path from a variable of the frame, as in `L['self'].layers[0]`, and after a
    graph break that frame may be any submodule's. So each path is followed to its module, which
    is then looked up in the model.
    """
    frame = InstructionTranslator.current_tx()
    variables = {"L": frame.f_locals, "G": frame.f_globals}
    owner = frame.f_locals.get("self")
    model = compiled_model() or owner
    names = {}
    if isinstance(model, torch.nn.Module):
        names = {id(submodule): name for name, submodule in model.named_modules()}

    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    stacks = (node.meta.get("nn_module_stack") or {} for graph in graphs for node in graph.nodes)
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


def recompiles() -> tuple[str, int, str]:
    """The model or function that is being compiled, how often it has been, and why it is again."""
    code, model = InstructionTranslator.current_tx().f_code, compiled_model()
    name = code.co_qualname if model is None else type(model).__name__
    # Dynamo numbers the compiles of the code, which models of several classes may share.
    own = _compiles.setdefault(code if model is None else model, {})
    number = torch._guards.CompileContext.current_compile_id()
    # After `torch.compiler.reset()` the numbers start again.
    before = own.get(number.frame_id, ())
    earlier = [each for each in before if each.frame_compile_id < number.frame_compile_id]
    own[number.frame_id] = [*earlier, number]
    failures = guard_failures.get(code, []) if earlier else []
    latest = (text for text in reversed(failures) if text.startswith(f"{earlier[-1]}: "))
    return name, len(earlier) + 1, _explained(next(latest, ""))


def _explained(failure: str) -> str:
    """The failure of one of Dynamo's guards, as what changed and what to do about it."""
    guard = re.split("[#\n]", failure.partition(": ")[2])[0].strip()
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", guard)
    for pattern, advice in _ADVICE.items():
        if match := re.match(pattern, guard):
            return match.expand(advice)
    shown = f"Dynamo's condition `{guard}` no longer holds; " if guard else ""
    return f"{shown}TORCH_LOGS=recompiles shows the line of the model that needs it"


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


def compiled_model() -> torch.nn.Module | None:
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
