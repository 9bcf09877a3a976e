"""Compiles a Triton kernel for a named GPU, with none present, into a plan for our launcher."""

from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mlirpipe.runtime.program.plan import KernelCode, Launch, Plan, Scalar, Slot, Step, TensorMap

_TYPES = {
    torch.half: "fp16",
    torch.bfloat16: "bf16",
    torch.float: "fp32",
    torch.int8: "i8",
    torch.int32: "i32",
}
_SWIZZLE_BYTES = (0, 32, 64, 128)
_OPTIONS = {"enable_fp_fusion": True, "ptx_version": 88}
"""PTX 8.8 is read both by the assemblers that Triton brings and by any of CUDA 13."""
_SCRATCH_POINTERS = 2
"""Triton adds them to every kernel."""


class Boxes(NamedTuple):
    """A matrix that is passed as a tensor descriptor."""

    tensor: torch.Tensor
    shape: tuple[int, int]


def _type_of(argument) -> str:
    if isinstance(argument, Boxes):
        return f"tensordesc<{_TYPES[argument.tensor.dtype]}[{','.join(map(str, argument.shape))}]>"
    return "i32" if isinstance(argument, int) else f"*{_TYPES[argument.dtype]}"


def plan_of(kernel, arch, grid, arguments, constants, **options):
    """The plan and its tensors, of which the last is the result."""
    signature = dict(zip(kernel.arg_names, map(_type_of, arguments), strict=False))
    # As Triton's own launcher would find. Without this, it uses no wide access.
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, each in enumerate(arguments)
        if isinstance(each, torch.Tensor) or (isinstance(each, int) and each % 16 == 0)
    }
    source = ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    target = GPUTarget("cuda", int(arch[3:5]), 32)
    compiled = triton.compile(source, target=target, options=options | _OPTIONS)
    descriptors, tensors, parameters = iter(compiled.metadata.tensordesc_meta or ()), [], []
    for argument in arguments:
        if isinstance(argument, int):
            parameters.append(Scalar(argument))
        elif isinstance(argument, Boxes):
            parameters += _descriptor(argument.tensor, len(tensors), next(descriptors))
            tensors.append(argument.tensor)
        else:
            parameters.append(len(tensors))
            tensors.append(argument)
    launch = Launch(
        compiled.name,
        (*grid, 1, 1)[:3],
        (32 * compiled.metadata.num_warps, 1, 1),
        compiled.metadata.shared,
        (*parameters, *[Scalar(0)] * _SCRATCH_POINTERS),
    )
    reads = tuple(Slot("input", n, tensor.nbytes) for n, tensor in enumerate(tensors[:-1]))
    step = Step("triton", reads, (Slot("output", 0, tensors[-1].nbytes),))
    code = KernelCode(compiled.asm["ptx"].encode(), launches=(launch,))
    return Plan(arch, (), {"triton": code}, (step,), (), 0), tensors


def _descriptor(matrix, slot, layout):
    size, box = matrix.itemsize, tuple(layout["block_size"][::-1])
    shape, strides = tuple(matrix.shape)[::-1], (matrix.stride(0) * size,)
    mapped = TensorMap(slot, 0, size, shape, strides, box, _SWIZZLE_BYTES[layout["swizzle"]])
    return [mapped, *map(Scalar, (*matrix.shape, *matrix.stride()))]
