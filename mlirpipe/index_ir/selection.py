"""Selects ops by scope, in functions that several layers may share.

A kernel or a repeated function has the locations of its first call. Where a selection tells its
calls apart, it is split, and each copy takes the locations of a call of its own.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch_mlir import ir

from mlirpipe import scopes
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, repeats
from mlirpipe.index_ir.symbols import enclosing_function
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.locations import LocatedError, Origin, fused_location, origin_of, origins

Site = tuple[Origin, ...]
"""The origins of one call of a function, in the order of the function's own."""

_split_by: ContextVar[Collection[str] | None] = ContextVar("split_by", default=None)


def is_in(op: ir.Operation | ir.OpView, *patterns: str) -> bool:
    """Whether one of `patterns` selects a scope of `op`, or none is given.

    A fused op or a kernel is in each scope that it has work of. A pass that runs after
    `mlirpipe-merge-kernels` needs an option `scopes` with its patterns, which splits the kernels.
    """
    scopes.check_against_model(patterns)
    op, function = op.operation, enclosing_function(op.operation)
    own, answers = origins(op.location), set()
    if function is not None and _may_be_shared(function):
        written = origins(function.location)
        answers = {
            _selects(patterns, [*map(_renaming(written, site), own)]) for site in sites_of(function)
        }
    split_by = _split_by.get()
    if len(answers) > 1 or not (split_by is None or set(patterns) <= set(split_by)):
        raise LocatedError(
            f"layers share this function, so {', '.join(map(repr, patterns))} cannot select in it:"
            " give the pass an option `scopes` that holds its patterns",
            origin_of(op),
        )
    return answers.pop() if answers else _selects(patterns, own)


@contextmanager
def split_only_by(patterns: Collection[str] | None) -> Iterator[None]:
    """Around the stages that see a kernel without its calls. None allows any pattern again."""
    token = _split_by.set(patterns)
    try:
        yield
    finally:
        _split_by.reset(token)


def scopes_of(op: ir.Operation) -> tuple[str, ...]:
    """An op with no scope, as in hand-written IR, belongs to the model itself."""
    return _scopes(origins(op.location))


def scopes_in(root: ir.OpView | ir.Operation) -> set[str]:
    locations = {op.location for op in walk(root)}
    return {origin.scope or "" for location in locations for origin in origins(location)}


def matched_by(patterns: Sequence[str], site: Site) -> Hashable:
    """A key that is equal for the calls of a function that these patterns cannot tell apart."""
    return tuple(
        (number, position)
        for number, pattern in enumerate(patterns)
        for position, origin in enumerate(site)
        if scopes.matches(pattern, origin.scope or "")
    )


def split_by_patterns(module: ir.Operation, patterns: Sequence[str]) -> None:
    key_of = functools.partial(matched_by, patterns)
    for function in functions.entry_points(module):
        if attrs.REPEATED in function.attributes:
            _split(function, lambda call: key_of(tuple(origins(call.location))))
    for kernel in functions.kernels(module):
        split_kernel(kernel, key_of)


def split_kernel(kernel: ir.Operation, key_of: Callable[[Site], Hashable]) -> list[ir.Operation]:
    """Give the calls with each key a kernel of their own. Returns those kernels."""
    key_of = functools.cache(key_of)
    if len(set(map(key_of, sites_of(kernel)))) > 1:
        for caller in dict.fromkeys(map(enclosing_function, _calls(kernel))):
            if attrs.REPEATED in caller.attributes:
                _split(caller, lambda outer, f=caller: tuple(map(key_of, _sites(kernel, f, outer))))
    return _split(kernel, lambda call: key_of(site_of(kernel, origins(call.location))))


def sites_of(function: ir.Operation) -> list[Site]:
    """One for each distinct call, with those in a repeated function counted for each layer."""
    found: list[Site] = []
    for caller in dict.fromkeys(map(enclosing_function, _calls(function))):
        outer_calls = _calls(caller) if attrs.REPEATED in caller.attributes else []
        found += [site for each in outer_calls or [None] for site in _sites(function, caller, each)]
    return list(dict.fromkeys(found))


def site_of(function: ir.Operation, called: Sequence[Origin]) -> Site:
    """A hand-written call that names no scope leaves the function its own."""
    has_scopes = any(origin.scope is not None for origin in called)
    return tuple(called if has_scopes else origins(function.location))


def relocate(function: ir.Operation, site: Site) -> None:
    """Give `function` and its ops the locations that they have in that call."""
    if (written := origins(function.location)) == list(site):
        return
    rename = _renaming(written, site)
    moved = functools.cache(lambda location: fused_location([*map(rename, origins(location))]))
    with function.context:
        for op in walk(function)[1:]:
            op.location = moved(op.location)
        function.location = fused_location(list(site))


def _split(function: ir.Operation, key_of: Callable[..., Hashable]) -> list[ir.Operation]:
    if not (calls := _calls(function)):
        return [function]
    with function.context:
        repeats.split_calls(function, key_of)
    symbols, first = ir.SymbolTable(function.parent), dict[ir.Operation, ir.Operation]()
    for call in calls:
        first.setdefault(symbols[call.attributes["callee"].value].operation, call)
    for copy, call in first.items():
        relocate(copy, site_of(copy, origins(call.location)))
    return list(first)


def _sites(function: ir.Operation, caller: ir.Operation, outer: ir.Operation | None) -> list[Site]:
    """The calls of `function` in `caller`, as they are in the call `outer` of that."""
    rename = repeats.renaming_in(caller, outer) if outer is not None else repeats.renaming([], [])
    name = builder.name_of(function)
    calls = (call for call in walk(caller, "func.call") if call.attributes["callee"].value == name)
    return [site_of(function, [*map(rename, origins(call.location))]) for call in calls]


def _renaming(written: Sequence[Origin], site: Site) -> repeats.Renaming:
    # Equal kernels can come from more or fewer of the model's ops.
    padded = [*site, *site[-1:] * (len(written) - len(site))]
    whole, by_scope = dict(zip(written, padded, strict=False)), repeats.renaming(written, padded)
    return lambda origin: whole.get(origin) or by_scope(origin)


def _calls(function: ir.Operation) -> list[ir.Operation]:
    return functions.calls_by_callee(function.parent)[builder.name_of(function)]


def _may_be_shared(function: ir.Operation) -> bool:
    return attrs.KERNEL in function.attributes or attrs.REPEATED in function.attributes


def _scopes(places: Sequence[Origin]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(o.scope for o in places if o.scope is not None)) or ("",)


def _selects(patterns: Sequence[str], places: Sequence[Origin]) -> bool:
    return not patterns or scopes.selects(patterns, _scopes(places))
