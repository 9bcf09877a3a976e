from torch_mlir import ir

from mlirpipe.schedule.transform_ops import transform_op


@transform_op("label", consumes=False, keeps_handles=True)
def label(op, text: str):
    """Set the attribute `tiny_tiles.label`, by which a reader of the IR finds the op."""
    op.attributes["tiny_tiles.label"] = ir.StringAttr.get(text)
