"""Rewrite patterns written as plain functions, and applied by MLIR's greedy driver."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir, rewrite

from mlirpipe.mlir.locations import LocatedError, origin_of

Replacement: TypeAlias = ir.Value | ir.Operation | ir.OpView | Sequence[ir.Value] | None
Rewrite = Callable[..., Replacement]

_MAX_SWEEPS = 100


def pattern(*op_names: str, benefit: int = 1) -> Callable[[Rewrite], Callable[..., None]]:
    """Turn a function of one op into a pass that rewrites every op called one of `op_names`.

    The function returns None to leave the op alone, or else what replaces its results: a value, a
    list of values or a new op. New ops go in front of the old one and take its location. If it
    changes the op in place, it returns that op. Keyword parameters become the pass's options.
    """

    def decorate(function: Rewrite) -> Callable[..., None]:
        @functools.wraps(function)
        def apply(root: ir.OpView, **options: Any) -> None:
            _apply(root, [(functools.partial(function, **options), op_names, benefit)])

        apply.__pattern__ = (function, op_names, benefit)  # type: ignore[attr-defined]
        return apply

    return decorate


def apply_patterns(root: ir.Module | ir.Operation | ir.OpView, *patterns: Any) -> None:
    """Apply functions decorated with `pattern` together, folding too, until nothing changes."""
    _apply(root, [each.__pattern__ for each in patterns])


def _apply(root: Any, patterns: list[tuple[Rewrite, tuple[str, ...], int]]) -> None:
    op = root.operation
    failures: list[BaseException] = []
    native = rewrite.RewritePatternSet(op.context)
    for function, op_names, benefit in patterns:
        for name in op_names:
            if not op.context.is_registered_operation(name):
                raise LocatedError(f"a pattern matches '{name}', which is not an op", origin_of(op))
            native.add(name, functools.partial(_attempt, function, failures), benefit)
    config = rewrite.GreedyRewriteConfig()
    config.max_iterations = _MAX_SWEEPS
    # Without a bound, one sweep never ends if two patterns undo each other.
    config.max_num_rewrites = 1000
    try:
        rewrite.apply_patterns_and_fold_greedily(op, native.freeze(), config)
    except RuntimeError:
        message = f"the patterns still changed the IR after {_MAX_SWEEPS} sweeps"
        failures.append(LocatedError(message, origin_of(op)))
    if failures:
        raise failures[0]


def _attempt(
    function: Rewrite, failures: list[BaseException], op: ir.OpView, rewriter: Any
) -> bool:
    """True means "no match" to the bindings. An exception must not unwind through MLIR's frames."""
    if failures:
        return True
    try:
        with rewriter.ip, op.location:
            replacement = function(op)
        if replacement is None:
            return True
        if isinstance(replacement, ir.Operation | ir.OpView) and replacement == op:
            return False
        rewriter.replace_op(op, _values(replacement, op))
    except BaseException as error:
        failures.append(error)
        return True
    return False


def _values(replacement: Any, op: ir.OpView) -> list[ir.Value]:
    if isinstance(replacement, ir.Operation | ir.OpView):
        replacement = replacement.operation.results
    values = list(replacement) if isinstance(replacement, Sequence) else [replacement]
    results = list(op.operation.results)
    if len(values) != len(results) or not all(
        isinstance(value, ir.Value) and value not in results for value in values
    ):
        raise LocatedError(
            f"a pattern must replace the {len(results)} result(s) of '{op.operation.name}'"
            " with as many other values",
            origin_of(op),
        )
    return values
