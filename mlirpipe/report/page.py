"""A profile as one HTML page. Jinja escapes every value, so names stay text."""

import linecache
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import jinja2
import torch
from markupsafe import Markup
from rich.console import Console
from rich.progress import track

from mlirpipe import __version__
from mlirpipe.mlir.locations import Origin
from mlirpipe.report import text
from mlirpipe.report.breakdown import GLUE, Breakdown, origin_of
from mlirpipe.report.listing import Passage, listings
from mlirpipe.report.plot import ErrorCurve, RooflinePlot
from mlirpipe.report.row import Row, count_cells
from mlirpipe.runtime.program.summary import OpRecord

_CONTEXT_LINES = 3
_COLUMN_LETTERS = 29
"""What fits in the first or last column of a row, at its narrowest."""
_TORCH = os.path.dirname(torch.__file__) + os.sep
_BETWEEN_PARTS = re.compile(r"(?<=[^\s./][./,])(?=\S)")


@dataclass
class Module:
    """A node of the module tree. Its numbers include those of the modules in it."""

    name: str
    scope: str
    row: Row | None = None
    """None if all its work is in kernels that count under another module."""
    eager_seconds: float | None = None
    layer: tuple[str, str] = ("", "")
    """Its class and its settings."""
    fallbacks: int = 0
    kernels: dict[str, float] = field(default_factory=dict)
    """The kernels that hold its own ops, and each one's seconds where it does the most work."""
    children: dict[str, "Module"] = field(default_factory=dict)
    own: "Module | None" = None
    """If it has children, the part of it that is in none of them."""

    def path_to(self, scope: str) -> list["Module"]:
        path = [self]
        parts = scope.split(".") if scope else []
        for depth, part in enumerate(parts, 1):
            child = Module(part, ".".join(parts[:depth]))
            path.append(path[-1].children.setdefault(part, child))
        return path

    def levels(self) -> Iterator[list["Module"]]:
        level = [self]
        while level:
            yield level
            level = [child for module in level for child in module.children.values()]


@dataclass(frozen=True)
class KernelEntry:
    name: str
    row: Row
    reasons: list[tuple[str | None, int]]
    """Of a fallback: each reason, and for how many of the model's ops it holds."""
    ops: list[tuple[Origin, list[str]]]
    """Each op and source line, with the scopes that it runs in."""
    listings: dict[str, list[Passage]]

    @property
    def is_fallback(self) -> bool:
        return self.row.events[0].is_fallback


class Sources:
    """The lines of the user's files that ops came from, each with the kernels that hold them."""

    def __init__(self) -> None:
        self._users: dict[str, dict[int, dict[str, None]]] = defaultdict(dict)

    def note(self, file: str, line: int, kernel: str) -> None:
        # A layer that no code of the user's calls, as in a bare Sequential, has torch's own line.
        if not file.startswith(_TORCH):
            self._users[file].setdefault(line, {})[kernel] = None

    def anchor(self, file: str | None, line: int) -> str | None:
        if file not in self._users or line not in self._users[file]:
            return None
        return f"source-{list(self._users).index(file)}-{line}"

    def excerpts(self) -> Iterable[tuple[str, list[tuple[int, str, list[str]]]]]:
        for file, users in self._users.items():
            linecache.checkcache(file)
            reach = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
            numbers = sorted({line + offset for line in users for offset in reach})
            lines = [(n, linecache.getline(file, n), list(users.get(n, ()))) for n in numbers]
            yield file, [(n, code.rstrip(), names) for n, code, names in lines if code or names]


def render(profile: Breakdown, shows_progress: bool) -> str:
    rows = profile.by_kernel()
    built = [name for name, row in rows.items() if profile._kernel(row)]
    printed = {
        name: listings(profile._kernel(rows[name]), profile.target)
        for name in (_counted(built) if shows_progress and built else built)
    }
    kernels = [_entry(profile, name, row, printed.get(name, {})) for name, row in rows.items()]
    sources, tree = Sources(), _module_tree(profile)
    for kernel in kernels:
        for origin, _ in kernel.ops:
            if origin.file:
                sources.note(origin.file, origin.line, kernel.name)
    scopes = [module.scope for level in tree.levels() for module in level]
    return (
        _environment()
        .get_template("report.html")
        .render(
            profile=profile,
            total=profile.total,
            roofline=profile._roofline,
            tree=tree,
            plot=RooflinePlot(rows, profile._peaks),
            curve=profile.findings and ErrorCurve(profile.findings),
            kernels=kernels,
            ranks={name: number for number, name in enumerate(rows, 1)},
            module_numbers={scope: number for number, scope in enumerate(scopes)},
            fallbacks=_fallbacks(profile.summary.fallbacks),
            sources=sources,
            glue=GLUE,
            version=__version__,
        )
    )


def _counted(names: Sequence[str]) -> Iterator[str]:
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        yield from track(names, "Printing the kernels' IR", console=console, transient=True)
        return
    for number, name in enumerate(names, 1):
        print(f"Printing the IR of {name}, {number} of {len(names)}", file=sys.stderr, flush=True)
        yield name


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlirpipe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = text.duration, text.amount, text.percent, text.rate, text.scope_name
    for function in (*formats, text.scope_pattern, count_cells, in_parts, if_long):
        environment.filters[function.__name__] = function
    environment.filters["file_name"] = lambda path: PurePath(path).name
    return environment


def in_parts(name: str) -> Markup:
    """A name or a path that a line may break between the parts of."""
    return Markup("<wbr>").join(_BETWEEN_PARTS.split(name))


def if_long(name: str, depth: int = 0) -> str:
    """The class of a cell that needs a line of its own, since a part would not fit its column."""
    longest = max(map(len, _BETWEEN_PARTS.split(name)))
    return " long" if longest + 2 * depth > _COLUMN_LETTERS else ""


def _entry(
    profile: Breakdown, name: str, row: Row, printed: dict[str, list[Passage]]
) -> KernelEntry:
    scopes = defaultdict(list)
    for origin in profile._origins(row):
        scopes[Origin(None, origin.op, origin.file, origin.line)].append(origin.scope or "")
    reasons = Counter(op.reason for op in profile.summary.fallbacks if op.op == name)
    return KernelEntry(name, row, reasons.most_common(), list(scopes.items()), printed)


def _fallbacks(records: list[OpRecord]) -> list[tuple[Origin, str | None, list[str]]]:
    """Layers repeat, so the ops of one source line are listed once, with all their scopes."""
    groups = defaultdict(list)
    for record in records:
        groups[record.op, record.source, record.reason].append(record)
    return [
        (origin_of(group[0]), group[0].reason, [record.scope for record in group])
        for group in groups.values()
    ]


def _module_tree(profile: Breakdown) -> Module:
    root = Module(profile.name, "")
    for record in profile.summary.records:
        for module in root.path_to(record.scope):
            module.fallbacks += record.reason is not None
    for name, row in profile.by_kernel().items():
        for event in row.events:
            for scope in event.scopes:
                held = root.path_to(scope)[-1].kernels
                held[name] = held.get(name, 0.0) + event.seconds * (scope == event.scope)
    own_rows, own_eager = profile.by_scope(), profile._eager_by_scope(None)
    for depth, level in enumerate(root.levels()):
        rows, eager = profile.by_scope(depth), profile._eager_by_scope(depth)
        for module in level:
            scope = module.scope
            module.row, module.eager_seconds = rows.get(scope), eager.get(scope)
            module.layer = profile._layers.get(re.sub(r"@\d+$", "", scope), module.layer)
            module.kernels = dict(sorted(module.kernels.items(), key=lambda item: -item[1]))
            if module.children and module.kernels:
                module.own = Module("(own ops)", scope, own_rows.get(scope), own_eager.get(scope))
                module.own.kernels, module.kernels = module.kernels, {}
    return root
