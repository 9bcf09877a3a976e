"""Drives a pipeline over a module of linalg, and hands the runtime a plan."""

from mlirpipe.compiler.module import CompiledModule, OutlinedModule, compile_module
from mlirpipe.compiler.weights import WeightStore

__all__ = ["CompiledModule", "OutlinedModule", "WeightStore", "compile_module"]
