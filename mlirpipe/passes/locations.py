"""For the authors of passes: errors that point at an op."""

from mlirpipe.mlir.locations import LocatedError, Origin, origin_of

__all__ = ["LocatedError", "Origin", "origin_of"]
