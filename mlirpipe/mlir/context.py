"""MLIR contexts, and the few ways of getting around IR that every pass needs."""

from collections import defaultdict
from itertools import repeat

from torch_mlir import ir
from torch_mlir._mlir_libs import _torchMlir
from torch_mlir.passmanager import PassManager


def new_context() -> ir.Context:
    """A context with every upstream dialect and Torch-MLIR's."""
    context = ir.Context()
    # Python passes and transform ops would deadlock on the GIL in MLIR's worker threads.
    context.enable_multithreading(False)
    # `torch_mlir.dialects.torch` has the same function, but defines a class for each of its ops.
    _torchMlir.register_dialect(context)
    # Python can load torch_c and tm_tensor only by running a pass that depends on them.
    empty = ir.Module.create(ir.Location.unknown(context))
    run_upstream(empty, "func.func(convert-torch-to-tmtensor)")
    return context


def walk(root: ir.Module | ir.Operation | ir.OpView, *names: str) -> list[ir.Operation]:
    """`root` and the ops inside it, outermost first; only those with one of `names` if given."""
    # The bindings turn an exception in the callback into a RuntimeError, Ctrl-C included. This
    # callback, a lookup that records its key, runs no Python code, so no signal is handled in it.
    visited: dict[ir.Operation, ir.WalkResult] = defaultdict(repeat(ir.WalkResult.ADVANCE).__next__)
    root.operation.walk(visited.__getitem__, ir.WalkOrder.PRE_ORDER)
    return [op for op in visited if op.name in names] if names else list(visited)


def body(op: ir.Module | ir.Operation | ir.OpView) -> ir.Block:
    """The first block of the first region of `op`."""
    return op.operation.regions[0].blocks[0]


def run_upstream(root: ir.Module | ir.Operation | ir.OpView, *passes: str) -> None:
    """Run upstream passes, spelled as in `--pass-pipeline`, on `root` in place."""
    op = root.operation
    PassManager.parse(f"{op.name}({','.join(passes)})", op.context).run(op)
