"""Patterns that select scopes: a module's path as `named_modules()` spells it, with wildcards."""

import difflib
import functools
import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase

from mlirpipe.errors import InputError

_REPEAT = re.compile(r"@\d+$")
_MOST_SUGGESTIONS = 3
_known: ContextVar[Callable[[], frozenset[str]] | None] = ContextVar("known_scopes", default=None)


def module_of(scope: str) -> str:
    """`scope` without the `@1` that marks a module's second call."""
    return _REPEAT.sub("", scope)


@functools.lru_cache(maxsize=1 << 16)
def matches(pattern: str, scope: str) -> bool:
    """Whether `pattern` matches `scope` or a module around it, as `fnmatch` does.

    The name of a module takes in all its calls, and `name@1` only the second.
    """
    return any(fnmatchcase(name, pattern) for name in _names_around(scope))


def selects(patterns: Iterable[str], scopes: Collection[str]) -> bool:
    """Whether any of `patterns` matches any of `scopes`."""
    return any(matches(pattern, scope) for pattern in patterns for scope in scopes)


def as_patterns(given: object, option: str) -> tuple[str, ...]:
    """The value of an option that takes one pattern or several."""
    if given is None:
        return ()
    found = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    patterns = tuple(each for each in found if isinstance(each, str))
    if patterns != found:
        raise InputError(f"{option} takes patterns of scopes, which are strings, not {given!r}")
    return patterns


def pattern_for(scope: str) -> str:
    """The pattern that selects `scope`, even if its name has a wildcard in it."""
    return glob.escape(scope)


def scope_name(scope: str) -> str:
    return scope or "(model)"


def scope_pattern(scopes: Sequence[str]) -> str:
    """Many scopes in short, such as `layer.*.{query,key}`."""
    paths = [scope.split(".") for scope in dict.fromkeys(scopes)]
    alike = [path for path in paths if len(path) == len(paths[0])]
    pattern = ".".join(_one_of(parts) for parts in zip(*alike, strict=True))
    others = len(paths) - len(alike)
    return scope_name(pattern) + (f" and {others} more" if others else "")


def _one_of(parts: Sequence[str]) -> str:
    names = list(dict.fromkeys(map(scope_name, parts)))
    if len(names) == 1:
        return names[0]
    return "*" if len(names) > 3 or all(map(str.isdecimal, names)) else f"{{{','.join(names)}}}"


def check_patterns(patterns: Iterable[str], scopes: Collection[str]) -> None:
    """Raise for a pattern that matches none of `scopes`, which are all those of one model."""
    for pattern in patterns:
        if any(matches(pattern, scope) for scope in (*scopes, "")):
            continue
        names = sorted({name for scope in scopes for name in _names_around(scope) if name})
        inner = [f"*.{pattern}"] if any(matches(f"*.{pattern}", name) for name in names) else []
        near = inner + difflib.get_close_matches(pattern, names, _MOST_SUGGESTIONS)
        outermost = [name for name in names if "." not in name][:_MOST_SUGGESTIONS]
        if near:
            hint = f"did you mean {' or '.join(map(repr, near[:_MOST_SUGGESTIONS]))}?"
        elif outermost:
            hint = f"its scopes include {', '.join(map(repr, outermost))}"
        else:
            hint = "it has no modules, so its only scope is ''"
        raise InputError(f"the pattern {pattern!r} matches no scope of the model: {hint}")


@contextmanager
def of_model(scopes: Iterable[str] | None) -> Iterator[None]:
    """Around a compile: all of the model's scopes, or None if only a piece of it is known.

    They are read when a pattern is first checked.
    """
    token = _known.set(None if scopes is None else functools.cache(lambda: frozenset(scopes)))
    try:
        yield
    finally:
        _known.reset(token)


def check_against_model(patterns: Iterable[str]) -> None:
    """For the patterns that a pass or a schedule names only as it runs."""
    patterns = as_patterns(patterns, "a selection")
    if (known := _known.get()) is not None:
        _check_once(patterns, known())


_check_once = functools.lru_cache(maxsize=64)(check_patterns)


def _names_around(scope: str) -> list[str]:
    module = module_of(scope)
    parts, call = module.split("."), scope.removeprefix(module)
    names = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
    return names + [name + call for name in names[1:] if call]
