"""Hand-written linalg gives PyTorch's values on each target."""

import ctypes

import pytest
import torch
from linalg_cases import CASES
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

from mlirpipe import Pipeline
from mlirpipe.compiler import targets
from mlirpipe.compiler.module import compile_module
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.mlir.context import new_context


def random_tensor(kind):
    dtype = DTYPES[str(getattr(kind, "element_type", kind))]
    shape = getattr(kind, "shape", [])
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype)
    return (
        torch.randint(0, 2, shape).bool()
        if dtype == torch.bool
        else torch.randint(-99, 99, shape, dtype=dtype)
    )


def check(case, run):
    """`run` gets the module, and tensors for its arguments and results."""
    torch.manual_seed(0)
    module = ir.Module.parse(case.text, new_context())
    inputs = [random_tensor(kind) for kind in module.body.operations[0].type.inputs]
    expected = case.reference(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    outputs = [
        torch.full(e.shape, torch.nan if e.is_floating_point() else 77).to(e.dtype)
        for e in expected
    ]
    given = [tensor.clone() for tensor in inputs]
    run(module, given, outputs)
    torch.testing.assert_close(given, inputs, rtol=0, atol=0)
    torch.testing.assert_close(outputs, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("target_name", ["cpu", "sm_80"])
@pytest.mark.parametrize("name", CASES)
def test_compiled_kernels(name, target_name):
    target = targets.resolve(target_name, emulate=target_name != "cpu")

    def run(module, inputs, outputs):
        target.executor(compile_module(module, {}, target).plan).run(inputs, outputs)

    check(CASES[name], run)


@pytest.mark.parametrize("name", CASES)
def test_main_function_after_to_cpu(name):
    def run(module, inputs, outputs):
        signature = module.body.operations[0].type
        is_tensor = [isinstance(t, ir.ShapedType) for t in (*signature.inputs, *signature.results)]
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*inputs, *outputs)]
        # The engine takes the address of each argument, and a tensor's argument is a pointer.
        packed = [
            ctypes.addressof(pointer) if indirect else pointer.value
            for pointer, indirect in zip(pointers, is_tensor, strict=True)
        ]
        engine = ExecutionEngine(Pipeline("mlirpipe-to-cpu").run(module), opt_level=0)
        main = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.raw_lookup("main"))
        main((ctypes.c_void_p * len(packed))(*packed))

    check(CASES[name], run)
