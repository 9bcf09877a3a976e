"""A program's native entry, with the Python objects that it may call."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from mlirpipe.errors import InputError
from mlirpipe.runtime import forks
from mlirpipe.runtime.calls.adapter import NOT_A_TENSOR, NUMPY, Adapter, data_address
from mlirpipe.runtime.cpu.architectures import require_features
from mlirpipe.runtime.cpu.assembly import assemble
from mlirpipe.runtime.cpu.image import ImageWriter
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.language import array
from mlirpipe.runtime.cpu.native.layout import Image
from mlirpipe.runtime.cpu.native.python_host import Mode
from mlirpipe.runtime.program.binding import complaint
from mlirpipe.runtime.program.named import find_operator
from mlirpipe.runtime.program.plan import CPU_ENTRY, Executor, KernelCode, Plan, Step
from mlirpipe.runtime.program.program import (
    CallOp,
    Operator,
    Program,
    Register,
    RunPlan,
    Signature,
    Stored,
    map_leaves,
)
from mlirpipe.runtime.program.structure import Container, refill, unflatten
from mlirpipe.sizes import Symbolic

ExecutorFor = Callable[[Plan], Executor]


class Linked:
    """Instructions in this process's memory, and all that they point at."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self._objects = adapter, list[Any]()
        self._kept: list[Any] = [linker().arena_use()]

    def kernel_address(self, code: KernelCode, step: Step) -> Hashable:
        self._kept.append(kernel := linker().load(code.code, step))
        return kernel[CPU_ENTRY]

    def data_address(self, tensor: Any) -> Hashable:
        self._kept.append(tensor)
        return data_address(tensor)

    def _keep(self, value: Any) -> int:
        self._objects.append(value)
        return len(self._objects) - 1

    def _link(self, image: ImageWriter, finish: Any = None) -> None:
        code, fields = image.finish()
        words = {"code": array(code), "initial": array(image.initial)}
        addresses = {name: ctypes.addressof(each) for name, each in words.items()}
        self._image = array(Image.words(**addresses, **fields))
        self.native = (
            *(ctypes.addressof(self._image), self.adapter.address, tuple(self._objects), finish),
            *(
                functools.partial(_fail, image.failures, self.adapter),
                (self._image, words, self._kept),
            ),
        )
        """As `python_calls` reads it. It alone keeps alive all that a running call needs."""


def _fail(failures: Sequence[Any], adapter: Adapter, number: int, culprit: Any) -> None:
    kind, text = failures[number]
    is_tensor = adapter.describe(culprit) != NOT_A_TENSOR
    raise kind(f"{text}, but got {adapter.layout(culprit)}" if is_tensor else text)


class Entry(Linked):
    """A program made ready to run. Safe to call from several threads.

    With `executor_for`, which is asked for each plan at its first run, plans are run from Python:
    on a GPU, or under a tool's eyes. `after` is called after each call that has a signature.
    """

    def __init__(
        self,
        program: Program,
        adapter: Adapter,
        executor_for: ExecutorFor | None = None,
        after: Callable[[], None] | None = None,
        checks_strides: bool = True,
        counts_writes: bool = True,
    ) -> None:
        super().__init__(adapter)
        self.program, self._executor_for, self._after = program, executor_for, after
        counter = adapter.count_writes if counts_writes else None
        self.count_writes = self._keep(counter) if counter else None
        self._stepped: Entry | None = None
        self._link(assemble(program, self, checks_strides), _finisher(program.signature, after))

    @property
    def last_use(self) -> int:
        return self._image[Image.WORDS - 1]

    @property
    def checks_inputs_itself(self) -> bool:
        """Whether it refuses all that it does not serve, with no help from Python."""
        writes_arrays = self.adapter is NUMPY and self.program.written_inputs
        return all(self.program.inputs) and not writes_arrays

    def run(self, inputs: Sequence[Any], mutables: list[Any] | None = None) -> Any:
        """The outputs as a tuple. With the call's `mutables`, as the model returns them."""
        result = linker().find((self.native,), inputs, mutables, Mode.RUN)
        if result is NotImplemented:
            raise InputError(complaint(self.program, inputs))
        return result

    def for_profiler(self) -> "Entry":
        """A twin that gives each kernel a span in `torch.profiler`, as the GPU's launcher does."""
        if self._executor_for:
            return self
        with forks.native_state:
            from mlirpipe.runtime.torch.stepping import SpannedExecutor

            twin = self._stepped or Entry(self.program, self.adapter, SpannedExecutor, self._after)
            self._stepped = twin
        return twin

    def constant(self, value: Any) -> int | Stored:
        value = self.adapter.constant(value)
        return value if isinstance(value, Stored) else self._keep(value)

    def operator(self, call: CallOp) -> tuple[int, list[Any]]:
        function, operands = self._function(call)
        return self._keep(function), operands

    def executor(self, call: RunPlan) -> int | None:
        executor_for = self._executor_for
        if executor_for is None:
            try:
                require_features(call.plan.features)
                return None
            except InputError:  # It can still be compiled and saved, for another CPU.
                executor_for = _refusing
        return self._keep(_plan_runner(call, executor_for))

    def _function(self, call: CallOp) -> tuple[Callable[[tuple[Any, ...]], Any], list[Any]]:
        """A function of a tuple, and the registers and sizes that the tuple must hold."""
        operands: list[Any] = []

        def link(arg: Any) -> Any:
            if isinstance(arg, Register | Symbolic):
                operands.append(arg)
            elif isinstance(arg, Program):
                return self._body(arg)
            return find_operator(arg.name) if isinstance(arg, Operator) else arg

        function = self.adapter.operator(call.operator.name)
        args, kwargs = map_leaves((call.args, call.kwargs), link)
        if list(map(id, args[: len(operands)])) == list(map(id, operands)):
            rest = args[len(operands) :]
            return lambda given: function(*given, *rest, **kwargs), operands

        def run(given: tuple[Any, ...]) -> Any:
            filled = map_leaves((args, kwargs), functools.partial(_fill, iter(given)))
            return function(*filled[0], **filled[1])

        return run, operands

    def _body(self, program: Program) -> Callable[..., Any]:
        """For an op such as `map`, which calls its body itself."""
        body = Entry(program, self.adapter, self._executor_for)
        return lambda *inputs: body.run(inputs, [])


def _fill(given: Iterator[Any], arg: Any) -> Any:
    return next(given) if isinstance(arg, Register | Symbolic) else arg


def _refusing(plan: Plan) -> Any:
    require_features(plan.features)


def _plan_runner(call: RunPlan, executor_for: ExecutorFor) -> Callable[[tuple[Any, ...]], None]:
    buffers, count = call.inputs + call.outputs, len(call.inputs)
    permuted = [(n, b.order) for n, b in enumerate(buffers) if b.order and b.updates is None]
    updated = [(n, b.updates) for n, b in enumerate(buffers) if b.updates is not None]
    executors: list[Executor] = []

    def run(operands: tuple[Any, ...]) -> None:
        if not executors:
            with forks.native_state:
                executors[:] = executors or [executor_for(call.plan)]
        tensors = list(operands[: len(buffers)])
        # The launcher needs only addresses, so it is spared a view of each tensor.
        for position, order in () if hasattr(executors[0], "takes_any_order") else permuted:
            tensors[position] = tensors[position].permute(order)
        for position, target in updated:
            tensors[position] = tensors[target]
        executors[0].run(tensors[:count], tensors[count:], operands[len(buffers) :])

    return run


def _finisher(signature: Signature | None, after: Callable[[], None] | None) -> Any:
    """What makes the model's result of the outputs, as `python_calls` takes it."""
    if signature is None:
        return None
    result, updates = signature.result, signature.updates
    is_tuple = isinstance(result, Container) and result.kind is tuple
    if not (updates or after) and (result is None or (is_tuple and _holds_only_tensors(result))):
        return None if is_tuple else True

    def finish(outputs: tuple[Any, ...], mutables: list[Any]) -> Any:
        leaves = iter(outputs)
        built = unflatten(result, leaves, mutables)
        for number, contents in updates:
            refill(mutables[number], contents, leaves, mutables)
        if after:
            after()
        return built

    return finish


def _holds_only_tensors(container: Any) -> bool:
    return all(item is None for _, item in container.items)
