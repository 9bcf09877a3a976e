"""The conditions on sizes that an `ExportedProgram` was traced under, such as a branch's."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from mlirpipe.errors import InputError
from mlirpipe.import_.graph.graph import Graph, spec
from mlirpipe.import_.sizes.sym_numbers import to_torch
from mlirpipe.import_.sizes.symbols import Unsupported
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import symbol

_NAMES = {**SYMPY_INTERP, "math": math, "inf": math.inf, "max": torch.sym_max, "min": torch.sym_min}


def broken_condition(program: ExportedProgram, inputs: Sequence[Any]) -> str | None:
    """`inputs` are the leaves of the arguments. A saved program has its conditions only as code."""
    for text, code in _conditions(program):
        if not eval(code, {**_NAMES, "inputs": inputs}):
            return text
    return None


def add_guards(program: ExportedProgram, graph: Graph, inputs: Sequence[Any]) -> None:
    """Asking the graph's symbols for an answer makes it a guard. `inputs` meet the conditions."""
    symbols, symbolic = graph.symbols, list(inputs)
    for position, node in enumerate(graph.inputs):
        if isinstance(spec(node), TensorSpec):
            shape = [to_torch(size, symbols) for size in spec(node).shape]
            symbolic[position] = _Sized(shape)
    try:
        broken_condition(program, symbolic)
    except (Unsupported, TypeError):  # Our sizes cannot express the condition.
        for source in graph.interface().sources:
            symbols.are_equal(symbol(source.symbol), symbols.examples[source.symbol])


class _Sized(NamedTuple):
    shape: list[Any]

    def size(self) -> list[Any]:
        return self.shape


def _conditions(program: ExportedProgram) -> list[tuple[str, str]]:
    """Each as the user would spell it, and as code that reads `inputs`."""
    sources = _sources(program)
    found = []
    for guard in program._guards_code:
        code = guard
        for source in sorted(sources, key=len, reverse=True):
            code = code.replace(source, f"inputs[{sources[source]}]")
        text = re.sub(r"L\['(\w+)'\]", r"\1", guard)
        if "L[" in code:
            raise InputError(f"the exported program needs {text}, which names none of its inputs")
        # Any strides are served, by a copy.
        if not re.search(r"\.stride\(|\.storage_offset\(", code):
            found.append((text, code))
    return found


def _sources(program: ExportedProgram) -> dict[str, int]:
    """The position of each input, by the ways in which export's tracers spell it."""
    layout = program.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(layout.num_leaves), layout)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    sources = {f"L['flat_args'][{n}]": n for n in range(layout.num_leaves)}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        spellings = [f"L['{name}']", f"L['kwargs']['{name}']"]
        if starred := re.fullmatch(r"(.+)_(\d+)", name):
            spellings.append(f"L['{starred[1]}'][{starred[2]}]")
        for path, position in pytree.tree_leaves_with_path(value):
            sources |= {spelling + pytree.keystr(path): position for spelling in spellings}
    return sources
