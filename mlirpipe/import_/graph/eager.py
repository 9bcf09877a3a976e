"""The ops that the user keeps in PyTorch, with `eager=` or `torch.compiler.disable`."""

from collections.abc import Sequence

from torch import fx
from torch.fx.node import map_aggregate

from mlirpipe.import_.graph.graph import Body, Graph, origin
from mlirpipe.scopes import matches

DISABLED = "mlirpipe_disabled"
"""In the `meta` of a node that was traced under `torch.compiler.disable`."""
_REASON = "kept_eager"


def keep_eager(graph: Graph, patterns: Sequence[str], inherited: str | None = None) -> None:
    """Mark those ops. A branch or a loop that is kept takes its body with it."""
    for node in graph.calls:
        scope = origin(node).scope or ""
        selected = (f"it is selected by eager={p!r}" for p in patterns if matches(p, scope))
        disabled = node.meta.get(DISABLED) and "it is under torch.compiler.disable"
        if reason := inherited or disabled or next(selected, None):
            node.meta[_REASON], arguments = reason, list[object]()
            map_aggregate((node.args, node.kwargs), arguments.append)
            for body in (each for each in arguments if isinstance(each, Body)):
                keep_eager(body.graph, patterns, reason)


def why_eager(node: fx.Node) -> str | None:
    """None unless the node is marked. A marked one is neither rewritten nor compiled."""
    return node.meta.get(_REASON)
