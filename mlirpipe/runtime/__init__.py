"""Runs, saves and loads compiled programs. Nothing here imports MLIR."""
