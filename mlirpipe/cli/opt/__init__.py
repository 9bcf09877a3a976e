"""`mlirpipe-opt`: the command line of `mlir-opt`, with Python passes beside the upstream ones."""
