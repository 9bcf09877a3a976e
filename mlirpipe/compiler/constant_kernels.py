"""Runs the kernels that fold and pack weights: with torch, or compiled where that is quicker."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe.compiler.building import KernelBuilder, KernelSource, is_schedule, parsed
from mlirpipe.cpu.target import CpuTarget
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.evaluate import SlabEvaluator
from mlirpipe.index_ir.tensor import Graph, Literal, Tensor, in_order
from mlirpipe.runtime.program.plan import Plan, Slot, Step
from mlirpipe.runtime.torch.executor import CpuExecutor
from mlirpipe.runtime.torch.specs import allocate

HOST = CpuTarget()
"""Weights are packed here, whatever the program's target."""
_OPS_WORTH_COMPILING = 1 << 24
"""torch takes about 15 ms for so many. A compile takes 80, and serves every layer of that shape."""


@dataclass(frozen=True)
class ConstantKernel:
    """Which way it runs follows from its structure alone, so it always rounds the same way."""

    source: KernelSource

    @cached_property
    def graph(self) -> Graph:
        return self.source.graph()

    def write(self, operands: Sequence[torch.Tensor], result: torch.Tensor) -> None:
        """All the tensors are contiguous and on the CPU."""
        if self._executor is None:
            self._evaluator.write(operands, result)
            return
        (step,) = self._executor.plan.steps
        workspace = [allocate(int(slot.nbytes)) for slot in step.writes[1:]]
        self._executor.run(operands, [result, *workspace])

    @cached_property
    def _evaluator(self) -> SlabEvaluator:
        return SlabEvaluator(self.graph)

    @cached_property
    def _executor(self) -> CpuExecutor | None:
        # A schedule would hoist a literal into one more constant kernel.
        has_literals = any(isinstance(each, Literal) for each in in_order(self.graph.results))
        if has_literals or self._evaluator.cost < _OPS_WORTH_COMPILING:
            return None
        pipeline = HOST.pipeline()
        first = next(number for number, stage in enumerate(pipeline) if is_schedule(stage))
        scheduling = pipeline[first : first + 1]
        builder = KernelBuilder(HOST, scheduling, pipeline[first + 1 :], scheduling)
        code = builder.start_cached(_as_ordinary(self.source), {})().code
        reads = [Slot("input", n, _bytes(each)) for n, each in enumerate(self.graph.arguments)]
        sizes = _bytes(self.graph.results[0]), *code.workspace_bytes
        writes = [Slot("output", n, nbytes) for n, nbytes in enumerate(sizes)]
        step = Step(self.source.name, tuple(reads), tuple(writes), flops=self._evaluator.cost)
        return CpuExecutor(Plan(HOST.name, code.features, {step.kernel: code}, (step,), (), 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstantKernel, (self.source,)


def _as_ordinary(source: KernelSource) -> KernelSource:
    with parsed(source.text) as module:
        (kernel,) = functions.kernels(module)
        del kernel.attributes[attrs.CONSTANT]
        kernel.attributes[attrs.EXACT] = ir.UnitAttr.get()
        signatures.unmark_arguments(kernel, attrs.CONSTANT)
        return KernelSource.of(kernel)


def _bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape)) * BYTES[tensor.dtype]
