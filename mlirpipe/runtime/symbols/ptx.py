"""Puts the scopes and lines of a GPU plan's steps into its PTX."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from mlirpipe.runtime.program.plan import KernelCode, Plan, Step
from mlirpipe.runtime.symbols.naming import Naming, copy_for, is_requested

_FILE = re.compile(r'^[ \t]*\.file[ \t]+(\d+) "(.*)"\n?', re.MULTILINE)
_LOC = re.compile(r"^[ \t]*\.loc[ \t]+(\d+) .*", re.MULTILINE)
_ENTRY = re.compile(r"(?<=\.entry |\.globl\t)[\w$]+|(?<=[ \[])[\w$]+(?=_param_\d)")
"""A function's name, where it is declared and in the names of its parameters."""
_NEEDS_ESCAPE = re.compile(rb"[^\w ./<>-]")


def named(plan: Plan) -> Plan:
    """The same work. A kernel whose steps have no scope, as in tuning, stays as it is."""
    users: dict[Hashable, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for each in (step, *(other.step for other in step.alternatives)):
            users[each.kernel, copy_for(each)].append(each)
    kernels: dict[str, KernelCode] = {}
    names = {}
    for key, steps in users.items():
        name, code = steps[0].kernel, plan.kernels[steps[0].kernel]
        names[key] = f"{name} (copy {len(kernels)})" if name in kernels else name
        kernels[names[key]] = _named(code, Naming(steps)) if steps[0].scopes else code

    def with_its_copy(step: Step) -> Step:
        others = tuple(replace(each, step=with_its_copy(each.step)) for each in step.alternatives)
        return replace(step, kernel=names[step.kernel, copy_for(step)], alternatives=others)

    steps_now = tuple(map(with_its_copy, plan.steps)) if is_requested() else plan.steps
    return replace(plan, kernels=kernels, steps=steps_now)


def _named(code: KernelCode, naming: Naming) -> KernelCode:
    own = dict.fromkeys(launch.entry for launch in code.launches)
    entries = {entry: f"{_identifier(naming.symbol)}_launch{n}" for n, entry in enumerate(own)}
    text = _ENTRY.sub(lambda found: entries.get(found[0], found[0]), code.code.decode())
    launches = tuple(replace(launch, entry=entries[launch.entry]) for launch in code.launches)
    return replace(code, code=_with_lines(text, naming).encode(), launches=launches)


def _identifier(symbol: str) -> str:
    if not is_requested():
        # Each layer may be a plan of its own. With the same text, the driver assembles it once.
        symbol = re.sub(r"(?<![^.])\d+(?=[.@])", "*", symbol)
    name = re.sub(r"\W+", "_", symbol.replace("*", "N"), flags=re.ASCII)
    return f"_{name}" if name[0].isdigit() else name


def _with_lines(text: str, naming: Naming) -> str:
    lines = {number: naming.line_at(site) for number, site in _FILE.findall(text)}
    files = list(dict.fromkeys(line[0] for line in lines.values() if line))
    directives = {
        number: f"\t.loc\t{files.index(line[0]) + 1} {line[1]} 0" if line else "\t.loc\t1 0 0"
        for number, line in lines.items()
    }
    text = _LOC.sub(lambda found: directives[found[1]] if files else "", _FILE.sub("", text))
    return text + "".join(f'\n\t.file\t{n} "{_escaped(file)}"\n' for n, file in enumerate(files, 1))


def _escaped(path: str) -> str:
    """PTX is ASCII, and has C's escapes."""
    return _NEEDS_ESCAPE.sub(lambda found: b"\\%03o" % found[0][0], os.fsencode(path)).decode()
