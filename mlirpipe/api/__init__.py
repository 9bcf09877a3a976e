"""The public functions and classes, which `mlirpipe` loads on first use."""
