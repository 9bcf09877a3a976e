"""Moves the body of an `scf.for` into a new loop that a step builds in its place."""

from collections.abc import Collection, Mapping

from torch_mlir import ir

from mlirpipe.gpu.mapping.thread import Values
from mlirpipe.gpu.steps.nest import erase_with_producers
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk

Substitution = Mapping[ir.Value, ir.Value]


def inits_of(loop: ir.Operation) -> Values:
    return list(loop.operands)[3:]


def move_body(
    loop: ir.Operation,
    values: Substitution,
    state: Values,
    left_behind: Collection[ir.Operation] = (),
) -> Values:
    """Move a loop's body to the insertion point, to carry `state`. Returns what it yields."""
    *ops, terminator = (op.operation for op in body(loop).operations)
    anchor = builder.index_constant(0).owner
    for op in ops:
        if op not in left_behind:
            op.move_before(anchor)
    for old, new in {
        **values,
        **dict(zip(list(body(loop).arguments)[1:], state, strict=True)),
    }.items():
        for use in list(old.uses):
            if use.owner.name != "memref.dealloc":
                use.owner.operands[use.operand_number] = new
    anchor.erase()
    return list(terminator.operands)


def copy_from_body(op: ir.Operation, values: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Copy `op` to the insertion point, with the ops of its block that it needs."""
    for value in [value for inner in walk(op) for value in inner.operands]:
        owner = value.owner
        is_sibling = not isinstance(owner, ir.Block) and owner.operation.block == op.block
        if is_sibling and value not in values:
            values.update(
                zip(owner.results, copy_from_body(owner.operation, values).results, strict=True)
            )
    copy = op.clone().operation
    for inner in walk(copy):
        for position, value in enumerate(inner.operands):
            if value in values:
                inner.operands[position] = values[value]
    return copy


def replace_loop(loop: ir.Operation, results: Values) -> list[ir.Operation]:
    """Replace `loop` by `results`. Returns the new loop, or nothing if one step needed none."""
    for old, new in zip(loop.results, results, strict=True):
        old.replace_all_uses_with(new)
    erase_with_producers(loop)
    return [value.owner.operation for value in results[:1] if value.owner.name == "scf.for"]
