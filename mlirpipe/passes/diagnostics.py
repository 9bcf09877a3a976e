"""For the authors of passes: remarks and warnings about an op."""

from mlirpipe.mlir.diagnostics import PassError, remark, warning

__all__ = ["PassError", "remark", "warning"]
