"""A generator's session on a GPU. The native loop calls back for each pass, and samples here.

The cache is torch's tensors on the device. A step is shown its columns in whole blocks, and is told
by a tensor where to write, so that the sizes of many steps are the same and one graph replays them.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.rounding import round_up
from mlirpipe.runtime.calls.entry import Entry, Linked
from mlirpipe.runtime.cpu.image import ImageWriter
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.arguments import MAX_RANK
from mlirpipe.runtime.cpu.native.layout import Op
from mlirpipe.runtime.cpu.native.python_host import Mode
from mlirpipe.runtime.gpu.executors import executor_for
from mlirpipe.runtime.loop.session import Session
from mlirpipe.runtime.program.binding import complaint
from mlirpipe.runtime.program.generator import LEADING_INPUTS, CacheSpec, GeneratorSpec
from mlirpipe.runtime.program.program import Layout, Program
from mlirpipe.runtime.torch.adapter import TORCH

_BLOCK = 256
"""Columns. A graph lasts for so many steps, and attention is shown half as many in vain."""
_STAND_IN = Layout((1,), "uint8", (1,))
"""The native cache has one for the states and one for the sources, to know that there are some."""


def entries_of(programs: Sequence[Program], emulate: bool) -> list[Entry]:
    """They do not wait for their checks, which would cut the graph. The tokens are checked here."""
    return [
        Entry(each, TORCH, lambda plan: executor_for(plan, emulate, waits=False), None, False)
        for each in programs
    ]


class GpuSession(Session):
    def __init__(self, spec: GeneratorSpec, entries: Sequence[Entry]) -> None:
        self._whole, self._programs = spec, entries
        self._device = (entries[0].program.inputs[0] or _STAND_IN).device
        self._cache: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._held: list[int] = []
        """The row of the request that each row of the cache is for."""
        me = weakref.proxy(self)
        callees = [_Callback(lambda given: me._step(*given), LEADING_INPUTS)]
        if spec.cache.sources:
            count = len(entries[-1].program.inputs)
            callees.append(_Callback(lambda given: me._encode(given), count))
        stand_ins = ((_STAND_IN,) * bool(each) for each in (spec.cache.states, spec.cache.sources))
        native = replace(spec, step_count=1, cache=CacheSpec((), *stand_ins))
        super().__init__(native, callees)

    def _encode(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        self._sources = list(self._run(self._programs[self._whole.step_count :], inputs))
        return torch.zeros(len(inputs[0]), dtype=torch.uint8)

    def _step(self, tokens: Any, starts: Any, seen: Any, kept: Any) -> torch.Tensor:
        (rows, count), spec = tokens.shape, self._whole
        first, shown = len(seen) - count, min(round_up(len(seen), _BLOCK), spec.context)
        if not first:
            self._held, self._cache = self.order.tolist(), []
        self._reserve(shown)
        for slot, row in enumerate(self.order[:rows].tolist() if len(self._held) > 1 else ()):
            if self._held[slot] != row:  # The row before it has finished.
                for tensor in self._cache + self._sources:
                    tensor[slot] = tensor[self._held.index(row)]
                self._held[slot] = row
        leading = [tokens, starts, seen.new_empty(shown), kept, torch.tensor(first)]
        inputs = leading + [tensor[:rows] for tensor in self._cache + self._sources]
        return self._run(self._programs[: spec.step_count], inputs)[0].cpu()

    @torch.inference_mode(False)
    def _reserve(self, columns: int) -> None:
        """Make room for more than so many."""
        spec = replace(self._whole.cache, sources=())
        self._cache = self._cache or [
            torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)
            for dtype, shape in spec.shapes(len(self._held), 0, 0)
        ]
        for n in range(len(spec.keys_and_values)):
            if (capacity := self._cache[n].shape[2]) <= columns:
                room = (0, 0, 0, 2 * columns - capacity)
                self._cache[n] = torch.nn.functional.pad(self._cache[n], room)

    def _run(self, entries: Sequence[Entry], inputs: Sequence[torch.Tensor]) -> Any:
        if (
            inputs[0].dtype == torch.int64
            and not 0 <= inputs[0].min() <= inputs[0].max() < self._whole.vocabulary
        ):
            raise OutOfRangeError(f"a token is not among the model's {self._whole.vocabulary}")
        inputs = [each.to(self._device) for each in inputs]
        outputs = linker().find(tuple(each.native for each in entries), inputs, None, Mode.RUN)
        if outputs is NotImplemented:
            raise InputError(complaint(entries[0].program, inputs))
        return outputs


class _Callback(Linked):
    """A program that gives its first inputs to a function, and returns the tensor from that."""

    def __init__(self, function: Callable[[Any], torch.Tensor], count: int) -> None:
        super().__init__(TORCH)
        image = ImageWriter()
        image.rank = MAX_RANK
        *inputs, result = (image.slot() for _ in range(count + 1))
        for position, slot in enumerate(inputs):
            image.emit(Op.INPUT, slot, position)
        image.emit(Op.ACCEPT)
        image.emit(Op.CALL, result, self._keep(function), *inputs)
        image.emit(Op.RETURN, result)
        self._link(image)
