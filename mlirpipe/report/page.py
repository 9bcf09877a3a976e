"""A profile as one HTML page. Jinja escapes every value, so names stay text."""

import linecache
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import jinja2

from mlirpipe import __version__
from mlirpipe.mlir.locations import Origin
from mlirpipe.report import text
from mlirpipe.report.listing import Passage, listings
from mlirpipe.report.plot import RooflinePlot
from mlirpipe.report.profile import Profile, Row, count_cells
from mlirpipe.runtime.summary import OpRecord

_CONTEXT_LINES = 3


@dataclass
class Module:
    """A node of the module tree. Its numbers include those of the modules in it."""

    name: str
    scope: str
    row: Row | None = None
    """None if all its work is in kernels that count under another module."""
    fallbacks: int = 0
    kernels: dict[str, None] = field(default_factory=dict)
    """The kernels that hold its own ops."""
    children: dict[str, "Module"] = field(default_factory=dict)

    def path_to(self, scope: str) -> list["Module"]:
        path = [self]
        parts = scope.split(".") if scope else []
        for depth, part in enumerate(parts, 1):
            child = Module(part, ".".join(parts[:depth]))
            path.append(path[-1].children.setdefault(part, child))
        return path


@dataclass(frozen=True)
class KernelEntry:
    name: str
    row: Row
    is_fallback: bool
    origins: list[Origin]
    """One for each op and source line."""
    listings: dict[str, list[Passage]]


class Sources:
    """The lines of the user's files that ops came from, each with the kernels that hold them."""

    def __init__(self) -> None:
        self._users: dict[str, dict[int, dict[str, None]]] = defaultdict(dict)

    def note(self, file: str, line: int, kernel: str) -> None:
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


def render(profile: Profile) -> str:
    rows = profile.by_kernel()
    kernels = [_entry(profile, name, row) for name, row in rows.items()]
    sources = Sources()
    for kernel in kernels:
        for origin in kernel.origins:
            if origin.file:
                sources.note(origin.file, origin.line, kernel.name)
    return (
        _environment()
        .get_template("report.html")
        .render(
            profile=profile,
            total=profile.total,
            roofline=profile._roofline,
            tree=_module_tree(profile),
            plot=RooflinePlot(rows, profile._roofline.peaks),
            kernels=kernels,
            kernel_ids={name: f"kernel-{number}" for number, name in enumerate(rows)},
            fallbacks=_fallbacks(profile.summary.fallbacks),
            sources=sources,
            version=__version__,
        )
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlirpipe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = text.duration, text.amount, text.percent, text.rate, text.scope_name
    for function in (*formats, text.scope_pattern, count_cells):
        environment.filters[function.__name__] = function
    environment.filters["file_name"] = lambda path: PurePath(path).name
    return environment


def _entry(profile: Profile, name: str, row: Row) -> KernelEntry:
    event = row.events[0]
    kernel: Any = profile._kernels.get((id(event.plan), event.name))
    origins = list(kernel._use.origins) if kernel else []
    if event.plan is None:
        origins = [_origin(op) for op in profile.summary.fallbacks if op.op == event.name]
    distinct = {(origin.op, origin.file, origin.line): origin for origin in reversed(origins)}
    return KernelEntry(
        name,
        row,
        event.plan is None,
        [origin for origin in origins if origin in distinct.values()],
        listings(kernel, profile.target) if kernel else {},
    )


def _origin(record: OpRecord) -> Origin:
    file, _, line = (record.source or ":0").rpartition(":")
    return Origin(record.scope, record.op, file or None, int(line))


def _fallbacks(records: list[OpRecord]) -> list[tuple[Origin, str | None, list[str]]]:
    """Layers repeat, so the ops of one source line are listed once, with all their scopes."""
    groups = defaultdict(list)
    for record in records:
        groups[record.op, record.source, record.reason].append(record)
    return [
        (_origin(group[0]), group[0].reason, [record.scope for record in group])
        for group in groups.values()
    ]


def _module_tree(profile: Profile) -> Module:
    root = Module(profile.name, "")
    for record in profile.summary.records:
        for module in root.path_to(record.scope):
            module.fallbacks += record.reason is not None
    for name, row in profile.by_kernel().items():
        for scope in dict.fromkeys(scope for event in row.events for scope in event.scopes):
            root.path_to(scope)[-1].kernels[name] = None
    level, depth = [root], 0
    while level:
        rows = profile.by_scope(depth)
        for module in level:
            module.row = rows.get(module.scope)
        level = [child for module in level for child in module.children.values()]
        depth += 1
    return root
