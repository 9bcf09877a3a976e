"""Patterns that select scopes: a module's path as `named_modules()` spells it, with wildcards."""

import difflib
import functools
import glob
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from mlirpipe.errors import InputError

_REPEAT = re.compile(r"@\d+$")
_MOST_SUGGESTIONS = 3


def module_of(scope: str) -> str:
    """`scope` without the `@1` that marks a module's second call."""
    return _REPEAT.sub("", scope)


@functools.lru_cache(maxsize=1 << 16)
def matches(pattern: str, scope: str) -> bool:
    """Whether `pattern` matches `scope` or a module around it, as `fnmatch` does.

    The name of a module takes in all its calls, and `name@1` only the second.
    """
    return any(fnmatchcase(name, pattern) for name in _names_around(scope))


def pattern_for(scope: str) -> str:
    """The pattern that selects `scope`, even if its name has a wildcard in it."""
    return glob.escape(scope)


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


def _names_around(scope: str) -> list[str]:
    module = module_of(scope)
    parts, call = module.split("."), scope.removeprefix(module)
    names = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
    return names + [name + call for name in names[1:] if call]
