"""The `mlirpipe` dialect: transform ops, written in Python, for what upstream lacks."""

from torch_mlir import ir


def load_transform_ops(context: ir.Context) -> None:
    """Make the dialect known to `context`."""
