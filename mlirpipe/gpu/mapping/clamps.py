"""Lets loads from a concatenation or a padded tensor be wide.

Such a load has its index clamped, so neighbouring lanes are not neighbours in memory. But where
the clamp acts, a guard discards the value, so it may as well clamp whole runs.
"""

from mlirpipe.gpu.mapping.runs import MAX_WIDTH
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import CHECK, Apply, Expr, Guard, Load
from mlirpipe.index_ir.index import Atom, Index
from mlirpipe.sizes import common_factor

Facts = frozenset[Index]
"""Indices that the guards around an expression show to be at least 0."""


def clamp_whole_runs(root: Expr) -> Expr:
    done: dict[tuple[Expr, Facts], Expr] = {}

    def visit(node: Expr, facts: Facts) -> Expr:
        if (node, facts) not in done:
            done[node, facts] = rebuilt(node, facts)
        return done[node, facts]

    def rebuilt(node: Expr, facts: Facts) -> Expr:
        if isinstance(node, Load) and facts:
            return node.tensor.load(_with_run_clamps(index, facts) for index in node.indices)
        if not isinstance(node, Apply) or node.name == CHECK:
            return node
        known = [facts] * len(node.operands)
        if node.name == "arith.select":
            condition = node.operands[0]
            negated = {condition.index * -1 - 1} if isinstance(condition, Guard) else set()
            known[1:] = facts | _implied_by(condition), facts | negated
        operands = tuple(map(visit, node.operands, known))
        return scalar.apply(node.name, operands, node.dtype, node.detail, node.origin)

    return visit(root, frozenset())


def _implied_by(condition: Expr) -> Facts:
    if isinstance(condition, Apply) and condition.name == "arith.andi":
        return frozenset().union(*map(_implied_by, condition.operands))
    return frozenset([condition.index] if isinstance(condition, Guard) else [])


def _with_run_clamps(index: Index, facts: Facts) -> Index:
    def changed(atom: Atom) -> Index:
        if not isinstance(atom, ix.Clamp) or not _never_acts(atom, facts):
            return Index({atom: 1}, 0)
        size, position = atom.high - atom.low + 1, atom.operand - atom.low
        run = common_factor(size, MAX_WIDTH)
        return (position // run).clamp(0, size // run - 1) * run + position % run + atom.low

    return ix.weighted_sum([(changed(atom), c) for atom, c in index.terms.items()], index.offset)


def _never_acts(clamp: ix.Clamp, facts: Facts) -> bool:
    margins = clamp.operand - clamp.low, clamp.operand * -1 + clamp.high
    known = [ix.constant(0), *facts]
    return all(any((margin - fact).bounds[0] >= 0 for fact in known) for margin in margins)
