"""For the authors of passes: which ops are in the scopes that a pattern selects."""

from mlirpipe.index_ir.selection import is_in

__all__ = ["is_in"]
