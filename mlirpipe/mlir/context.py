"""MLIR contexts, and the few ways of getting around IR that every pass needs."""

from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager


def new_context() -> ir.Context:
    """A context with every upstream dialect and Torch-MLIR's."""
    context = ir.Context()
    # Python passes and transform ops would deadlock on the GIL in MLIR's worker threads.
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


def walk(root: ir.Module | ir.Operation | ir.OpView, *names: str) -> list[ir.Operation]:
    """`root` and the ops inside it, outermost first; only those with one of `names` if given."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def body(op: ir.Module | ir.Operation | ir.OpView) -> ir.Block:
    """The first block of the first region of `op`."""
    return op.operation.regions[0].blocks[0]


def run_upstream(root: ir.Module | ir.Operation | ir.OpView, *passes: str) -> None:
    """Run upstream passes, spelled as in `--pass-pipeline`, on `root` in place."""
    op = root.operation
    PassManager.parse(f"{op.name}({','.join(passes)})", op.context).run(op)
