"""Hand-written PTX, run through the launcher, to test the emulator without the compiler."""

import torch

from mlirpipe.runtime.gpu.assembler import assemble
from mlirpipe.runtime.gpu.emulator import EmulatedDriver
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.program.plan import KernelCode, Launch, Plan, Slot, Step


def ptx(body, pointers):
    """A kernel in which %p0.. are its pointers, %t is its thread, %b its block and %s `tile`."""
    parameters = ", ".join(f".param .u64 arg{i}" for i in range(pointers))
    loads = "".join(f"ld.param.u64 %p{i}, [arg{i}];\n" for i in range(pointers))
    return f""".version 8.3
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry k({parameters})
{{
.reg .b64 %p<8>, %a<8>, %t, %b, %s;
.reg .b32 %r<24>;
.reg .pred %q<4>;
{loads}
mov.u32 %r0, %ctaid.x; cvt.u64.u32 %b, %r0;
mov.u32 %r0, %tid.x; cvt.u64.u32 %t, %r0;
mov.u64 %s, tile;
{body}
ret;
}}
""".encode()


def plan_of(body, inputs, outputs, threads=32, blocks=1, shared=0, checks=()):
    reads = tuple(Slot("input", i, tensor.nbytes) for i, tensor in enumerate(inputs))
    writes = tuple(Slot("output", i, tensor.nbytes) for i, tensor in enumerate(outputs))
    pointers = len(reads) + len(writes) + 1
    launch = Launch("k", (blocks, 1, 1), (threads, 1, 1), shared, tuple(range(pointers)))
    code = KernelCode(ptx(body, pointers), checks, launches=(launch,))
    step = Step("hand_written", reads, writes, scopes=("encoder.layer.3",))
    return Plan("sm_80", (), {"hand_written": code}, (step,), (), 0)


def run(body, inputs, outputs, **launch):
    """Fills `outputs` and returns the counts. NVIDIA's assembler vouches that the PTX is valid."""
    plan = plan_of(body, inputs, outputs, **launch)
    assemble(plan.kernels["hand_written"].code, "sm_80")
    driver = EmulatedDriver("sm_80")
    CudaExecutor(plan, driver).time_steps(inputs, outputs)
    return driver.step_counts[0]


def words(count):
    return torch.full((count,), -7, dtype=torch.int32)
