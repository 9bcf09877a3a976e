"""Passes a program's registers to a plan.

A decoding step has hundreds of tensors, so the usual case is checked in bulk, in loops of C.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from mlirpipe.errors import InputError
from mlirpipe.runtime.memory import result_maker
from mlirpipe.runtime.plan import Tensors
from mlirpipe.runtime.program import Buffer, RunPlan, TensorSpec
from mlirpipe.runtime.sizes import evaluator

_kind = attrgetter("shape", "dtype", "device")


class PlanCall:
    def __init__(
        self, instruction: RunPlan, run: Callable[[Tensors, Tensors, Sequence[int]], None]
    ) -> None:
        self._inputs, self._run = instruction.inputs, run
        made = [buffer for buffer in instruction.outputs if buffer.updates is None]
        # Layers repeat, so each distinct shape is computed once in a call.
        specs = list(dict.fromkeys(buffer.spec for buffer in (*instruction.inputs, *made)))
        self._evaluate: Any = evaluator([instruction.sizes, *((s.shape, s.strides) for s in specs)])
        self._layouts: tuple[Any, ...] = (None,)
        """The last sizes, and what follows from them."""
        self._specs = specs
        self._read = [buffer.register for buffer in instruction.inputs]
        self._made = [buffer.register for buffer in made]
        numbers = {spec: number for number, spec in enumerate(specs)}
        self._kinds = [[numbers[b.spec] for b in group] for group in (instruction.inputs, made)]
        self._permuted_inputs = [(n, b.order) for n, b in enumerate(self._inputs) if b.order]
        self._permuted_outputs = [(n, b.order) for n, b in enumerate(made) if b.order]
        self._updates = [
            (position, buffer.register, buffer.updates)
            for position, buffer in enumerate(instruction.outputs)
            if buffer.updates is not None
        ]
        self._is_on_cpu = all(buffer.spec.device.type == "cpu" for buffer in made)

    def __call__(self, registers: dict[int, Any], symbols: list[int]) -> None:
        if (layouts := self._layouts)[0] != symbols:
            layouts = self._layouts = self._layouts_for(symbols)
        _, sizes, expected, allocations = layouts
        given = list(map(registers.__getitem__, self._read))
        if list(map(_kind, given)) != expected:
            _refuse(given, expected)
        inputs = given.copy()
        for position, order in self._permuted_inputs:
            inputs[position] = inputs[position].permute(order)
        if not _are_readable(inputs):
            inputs = list(map(_readable, inputs))
        # In deterministic mode, PyTorch fills new memory.
        if self._is_on_cpu and not torch._C._get_deterministic_algorithms():
            outputs = [make(*layout) for make, layout, _ in allocations]
        else:
            outputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for _, (shape, strides, dtype), device in allocations
            ]
        registers.update(zip(self._made, outputs, strict=True))
        for position, order in self._permuted_outputs:
            outputs[position] = outputs[position].permute(order)
        for position, _, updated in self._updates:
            outputs.insert(position, inputs[updated])
        self._run(inputs, outputs, sizes)
        for _, register, updated in self._updates:
            registers[register] = given[updated]
            if inputs[updated] is not given[updated]:
                _write_back(given[updated], inputs[updated], self._inputs[updated])
        if self._updates:
            torch._C._increment_version([given[updated] for *_, updated in self._updates])

    def _layouts_for(self, symbols: list[int]) -> tuple[Any, ...]:
        sizes, *layouts = self._evaluate(symbols)
        pairs = list(zip(layouts, self._specs, strict=True))
        kinds = [(shape, spec.dtype, spec.device) for (shape, _), spec in pairs]
        allocations = [
            (result_maker(shape, spec.dtype), (shape, strides, spec.dtype), spec.device)
            for (shape, strides), spec in pairs
        ]
        read, made = self._kinds
        return symbols.copy(), sizes, [kinds[n] for n in read], [allocations[n] for n in made]


def _refuse(tensors: Tensors, expected: Sequence[tuple[Any, ...]]) -> None:
    """A fallback op need not return what it promised."""
    for tensor, (shape, dtype, device) in zip(tensors, expected, strict=True):
        if _kind(tensor) != (shape, dtype, device):
            wanted = TensorSpec(shape, dtype, (), device)
            raise InputError(f"a kernel takes {wanted}, but got {TensorSpec.of(tensor)}")


def _are_readable(tensors: Tensors) -> bool:
    is_dense = all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))
    return is_dense and all(map(Tensor.data_ptr, tensors))


def _readable(tensor: Tensor) -> Tensor:
    if tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if not tensor.data_ptr() and tensor.numel():
        raise InputError(f"a kernel cannot read a {type(tensor).__name__} that holds no data")
    return tensor


def _write_back(target: Tensor, written: Tensor, buffer: Buffer) -> None:
    """A plan has updated `written`, which is a view or a copy of `target`."""
    if written.data_ptr() != target.data_ptr():
        (target.permute(buffer.order) if buffer.order else target).detach().copy_(written)
