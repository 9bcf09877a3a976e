"""Plain helpers for MLIR's bindings: contexts, building ops, locations and diagnostics."""
