"""Turns a program into instructions for the native interpreter."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from mlirpipe.runtime.cpu.image import ImageWriter, Operand, Sizes, Slot
from mlirpipe.runtime.cpu.native.layout import ZERO, Op, Strides
from mlirpipe.runtime.cpu.plan_assembly import Addresses, write_plan
from mlirpipe.runtime.program.program import (
    CONTROL_FLOW,
    Buffer,
    CallOp,
    Instruction,
    Layout,
    Operator,
    Program,
    Register,
    RunPlan,
    Source,
    Stored,
    View,
    registers_in,
    registers_of,
)
from mlirpipe.sizes import Symbolic, symbol


class Host(Addresses, Protocol):
    """What runs the program. It keeps objects, which it gives the positions of."""

    count_writes: int | None
    """The object to call with the tensors that a call has changed in place."""

    def constant(self, value: Any) -> int | Stored: ...

    def operator(self, call: CallOp) -> tuple[int, list[Any]]:
        """The object that runs an op, and the registers and sizes to call it with."""

    def executor(self, call: RunPlan) -> int | None:
        """The object to call with the plan's inputs, outputs and sizes. None to run it natively."""


class _Number(NamedTuple):
    position: int


def assemble(program: Program, host: Host, checks_strides: bool = True) -> ImageWriter:
    """Without a signature, or with `checks_strides` off, the caller answers for the strides."""
    image = ImageWriter()
    used = {*registers_in(program.outputs), *(source.register for source in program.sources)}
    used.update(*map(registers_of, program.instructions))
    inputs = {n: image.slot() for n, spec in enumerate(program.inputs) if spec or n in used}
    for position, slot in inputs.items():
        image.emit(Op.INPUT, slot, position)
    scope = _Scope(program, host, image, dict(inputs), {})
    is_checked = checks_strides and program.signature is not None
    scope.check_inputs(is_checked and program.needs_strides)
    image.emit(Op.ACCEPT)
    if is_checked and program.written_inputs:
        image.emit(Op.APART, *_apart(program, inputs, image))
    scope.own(inputs)
    scope.write_instructions()
    if scope.changed and host.count_writes is not None:
        image.emit(Op.CALL, image.slot(), host.count_writes, *map(Slot.give_to_host, scope.changed))
    image.emit(Op.RETURN, *scope.for_host(program.outputs))
    return image


def _apart(program: Program, inputs: dict[int, Slot], image: ImageWriter) -> list[Operand]:
    text = (
        "the model writes to input {}, which shares memory with another input;"
        " pass a copy, or use torch.compile"
    )
    failures = {n: image.failure(text.format(n)) for n in program.written_inputs}
    return [word for n, slot in inputs.items() for word in (slot, failures.get(n, 0))]


class _Scope:
    """A program, or the body of a branch or a loop.

    A register holds a `Slot`, a `_Number`, a list of those, or a comparison of sizes, which is
    made where it is needed.
    """

    def __init__(
        self,
        program: Program,
        host: Host,
        image: ImageWriter,
        registers: dict[int, Any],
        symbols: dict[int, int],
    ) -> None:
        self._program, self._host, self._image, self._registers = program, host, image, registers
        examples = {n: image.constant(size) for n, size in enumerate(program.example_sizes)}
        self._sizes = Sizes(image, examples | symbols)
        self._writes_inputs = True
        """False in a body, whose writes go to its loop's own tensors and need not be undone."""
        self.changed: dict[Slot, None] = {}
        self._kept: dict[int, list[Slot]] = {}
        """By register, the slots of this scope that must last as long as it does."""
        self._keepers = Counter[Slot]()

    def check_inputs(self, checks_strides: bool = False) -> None:
        program, image = self._program, self._image
        for source in program.sources:
            self._read_symbol(source, f"a size of input {source.register} is too small")
        rule = Strides.OF_LONG_DIMS if program.example_sizes else Strides.ALL
        for position, spec in enumerate(program.inputs):
            if spec:
                failure = image.failure(f"input {position} must be {spec}")
                layout, slot = image.layout(spec, self._sizes), self._registers[position]
                image.emit(Op.EXPECT, slot, failure, rule * checks_strides, *layout)
        for margin, text in {guard.margin: guard.text for guard in program.guards}.items():
            image.emit(Op.REQUIRE, self._sizes[margin], image.failure(f"the program needs {text}"))

    def own(self, slots: dict[int, Slot]) -> None:
        for register, slot in slots.items():
            self._define(register, slot, [slot])

    def write_instructions(self) -> None:
        program = self._program
        last = {r: n for n, item in enumerate(program.instructions) for r in registers_of(item)}
        finished: list[list[int]] = [[] for _ in program.instructions]
        for register in last.keys() - set(registers_in(program.outputs)):
            finished[last[register]].append(register)
        for item, registers in zip(program.instructions, finished, strict=True):
            match item:
                case RunPlan():
                    self._run_plan(item)
                case View():
                    self._view(item)
                case CallOp():
                    self._call(item)
            self._release([slot for register in registers for slot in self._kept.pop(register, ())])

    def for_host(self, items: Sequence[Any]) -> list[Operand]:
        """As the operands of `Op.CALL`."""
        found = [self._value(item) for item in items]
        return [
            -each.position if isinstance(each, _Number) else self._slot(each).give_to_host()
            for each in found
        ]

    def _define(self, register: int, value: Any, kept: Sequence[Slot] = ()) -> None:
        self._registers[register], self._kept[register] = value, list(kept)
        self._keepers.update(kept)

    def _kept_by(self, item: Any) -> list[Slot]:
        return [slot for register in registers_in(item) for slot in self._kept.get(register, ())]

    def _release(self, slots: Sequence[Slot]) -> None:
        self._keepers.subtract(slots)
        unused = {s: 0 for s in slots if self._keepers[s] <= 0 and s not in self.changed}
        if unused:
            self._image.emit(Op.RELEASE, *unused)

    def _value(self, item: Any) -> Any:
        if isinstance(item, Symbolic) or type(item) is int:
            return _Number(self._sizes[item])
        if not isinstance(item, Register):
            self._keepers[slot := self._constant(item)] += 1
            return slot
        if item.number not in self._registers:
            slot = self._constant(self._program.constants[item.number])
            self._define(item.number, slot, [slot])
        return self._registers[item.number]

    def _constant(self, value: Any) -> Slot:
        slot, found = self._image.slot(), self._host.constant(value)
        if isinstance(found, Stored):
            address = self._image.constant(self._host.data_address(found))
            self._image.emit(Op.PLACE, slot, address, *self._layout(found.layout))
        else:
            self._image.emit(Op.OBJECT, slot, found)
        return slot

    def _slot(self, value: Any) -> Slot:
        """Where `value` is not in one, the host makes an object of it."""
        if isinstance(value, Slot):
            return value
        if not isinstance(value, CallOp):
            self._registers[-1] = value
            value = CallOp(Operator("builtins:int"), (Register(-1),), {}, -1)
        self._image.emit(Op.CALL, slot := self._image.slot(), *self._by_host(value))
        self._keepers[slot] += 1
        return slot

    def _tensor(self, register: int) -> Slot:
        return self._slot(self._value(Register(register)))

    def _number(self, item: Any) -> int:
        """The position of an int, or of 0 or 1 for a bool."""
        value, image = self._value(int(item) if isinstance(item, bool) else item), self._image
        if isinstance(value, CallOp):
            margin = self._sizes[value.args[0] - value.args[1] + 1]
            return image.compute(Op.LARGER, margin, ZERO)
        return value.position if isinstance(value, _Number) else image.compute(Op.ITEM, value)

    def _layout(self, spec: Layout) -> list[int]:
        return self._image.layout(spec, self._sizes)

    def _read_symbol(self, source: Source, complaint: str) -> None:
        image, sizes = self._image, self._sizes
        if source.dim is None:
            number = self._number(Register(source.register))
        else:
            image.rank = max(image.rank, source.dim + 1)
            number = image.compute(Op.SIZE, self._tensor(source.register), source.dim)
        sign = 1 if source.scale > 0 else -1
        formula = (symbol(0) - source.offset) * sign // abs(source.scale)
        sizes.symbols[source.symbol] = Sizes(image, {0: number})[formula]
        image.emit(Op.REQUIRE, sizes[symbol(source.symbol) - 1], image.failure(complaint))

    def _dense(self, buffer: Buffer) -> Slot:
        source = self._tensor(buffer.register)
        failure = self._image.failure(f"a kernel takes {buffer.spec}")
        layout, slot = self._layout(buffer.spec), self._image.slot(source)
        self._image.emit(Op.DENSE, slot, source, failure, *layout)
        return slot

    def _make(self, register: int, spec: Layout) -> Slot:
        slot = self._image.slot()
        self._image.emit(Op.MAKE, slot, lambda: slot.is_for_host, *self._layout(spec))
        self._define(register, slot, [slot])
        return slot

    def _run_plan(self, call: RunPlan) -> None:
        inputs = list(map(self._dense, call.inputs))
        updated = [call.inputs[b.updates] for b in call.outputs if b.updates is not None]
        if updated and self._writes_inputs and _may_fail_after_update(call, self._program):
            for target in [self._tensor(buffer.register) for buffer in updated]:
                self._image.emit(Op.BACK_UP, self._image.slot(), target)
        outputs = [
            self._make(b.register, b.spec) if b.updates is None else inputs[b.updates]
            for b in call.outputs
        ]
        if (executor := self._host.executor(call)) is None:
            write_plan(call.plan, inputs, outputs, self._sizes.inner(call.sizes), self._host)
            used = inputs
        else:
            operands = [*map(Slot.give_to_host, inputs + outputs), *self.for_host(call.sizes)]
            self._image.emit(Op.CALL, nothing := self._image.slot(), executor, *operands)
            used = [*inputs, nothing]
        for buffer in call.outputs:
            if (place := buffer.updates) is not None:
                self._write(buffer.register, call.inputs[place].register, inputs[place])
        self._image.emit(Op.RELEASE, *used)

    def _write(self, result: int, target: int, value: Slot) -> None:
        self._image.emit(Op.COPY, slot := self._tensor(target), value)
        self._define(result, slot, self._kept_by(Register(target)))
        self.changed[slot] = None

    def _view(self, view: View) -> None:
        base = self._dense(view.base)
        slot = self._image.slot(base)
        self._image.emit(Op.VIEW, slot, base, self._sizes[view.offset], *self._layout(view.spec))
        self._define(view.result, slot, [slot, base, *self._kept_by(Register(view.base.register))])

    def _call(self, call: CallOp) -> None:
        image, args, result = self._image, call.args, call.result
        first = self._registers.get(args[0].number) if args and _is_register(args[0]) else None
        match call.operator.name:
            case "higher_order.cond":
                self._define_results(result, self._branch(*args), args[1])
            case "higher_order.while_loop":
                self._define_results(result, self._loop(*args), args[1])
            case "_operator:getitem" if isinstance(first, list):
                item = first[args[1]]
                self._define(result, item, [item] if isinstance(item, Slot) else [])
            case "_operator:ge" if all(map(_is_size, args)):
                self._define(result, call)
            case "aten._assert_scalar.default" if isinstance(first, CallOp):
                margin = self._sizes[first.args[0] - first.args[1]]
                image.emit(Op.REQUIRE, margin, image.failure(args[1], RuntimeError))
            case "aten._local_scalar_dense.default" | "aten.item.default" if call.sources:
                self._define(result, _Number(self._number(args[0])))
            case "aten.clone.default" if not call.kwargs:
                self._clone(slot := image.slot(), args[0])
                self._define(result, slot, [slot])
            case "aten.copy_.default" if _is_register(args[1]) and call.record is None:
                self._write(result, args[0].number, self._tensor(args[1].number))
            case "aten.empty_strided.default" if call.record is None:
                dtype, device = (str(getattr(x, "name", x)) for x in call.kwargs.values())
                name = dtype.removeprefix("torch")[1:]
                self._make(result, Layout(tuple(args[0]), name, tuple(args[1]), device))
            case _:
                image.emit(Op.CALL, slot := image.slot(), *self._by_host(call))
                self._define(result, slot, [slot])
        for source in call.sources:
            self._read_symbol(source, f"{call.operator.name} gave a size that is too small")

    def _by_host(self, call: CallOp) -> list[Operand]:
        position, operands = self._host.operator(call)
        return [position, *self.for_host(operands)]

    def _clone(self, slot: Slot, item: Any) -> None:
        self._image.emit(Op.CLONE, slot, lambda: slot.is_for_host, self._slot(self._value(item)))

    def _define_results(self, register: int, values: list[Any], body: Program) -> None:
        is_single = body.signature is not None and body.signature.result is None
        slots = [value for value in values if isinstance(value, Slot)]
        self._define(register, values[0] if is_single else values, slots)

    def _branch(self, condition: Any, yes: Program, no: Program, operands: Any) -> list[Any]:
        image, given = self._image, list(map(self._value, operands))
        results = [self._place_for(*pair) for pair in zip(yes.outputs, no.outputs, strict=True)]
        otherwise = image.jump_ahead(unless=self._number(condition))
        self._body(yes, given).leave_in(results)
        end = image.jump_ahead(unless=ZERO)
        otherwise()
        self._body(no, given).leave_in(results)
        end()
        return results

    def _loop(self, condition: Program, body: Program, first: Any, others: Any) -> list[Any]:
        image, given = self._image, list(map(self._value, others))
        carried, following = ([self._place_for(item) for item in first] for _ in range(2))
        for place, item in zip(carried, first, strict=True):
            self._put(place, item)
        start, holds = len(image.code), _Number(image.variables())
        self._body(condition, carried + given).leave_in([holds])
        end = image.jump_ahead(unless=holds.position)
        step = self._body(body, carried + given)
        # What the body has written in place, as a scan's results, stays where it is.
        triples = zip(carried, following, body.outputs, strict=True)
        following = [old if step.holds(item, old) else new for old, new, item in triples]
        step.leave_in(following)
        for place, new in zip(carried, following, strict=True):
            if new is place:
                continue
            if isinstance(place, Slot):
                image.emit(Op.MOVE, place, new)
            else:
                image.emit(Op.ADD, place.position, new.position, ZERO)
        image.emit(Op.JUMP, ZERO, start - len(image.code))
        end()
        return carried

    def _place_for(self, *items: Any) -> Any:
        is_number = all(map(_is_size, items))
        return _Number(self._image.variables()) if is_number else self._image.slot()

    def _body(self, program: Program, inputs: Sequence[Any]) -> "_Scope":
        registers = dict(enumerate(inputs))
        body = _Scope(program, self._host, self._image, registers, self._sizes.symbols)
        body._writes_inputs = False
        body.check_inputs()
        body.write_instructions()
        return body

    def holds(self, item: Any, place: Slot | _Number) -> bool:
        return _is_register(item) and self._registers.get(item.number) is place

    def leave_in(self, places: Sequence[Slot | _Number]) -> None:
        """End a body: hand over its results, and free all else that it has made."""
        outputs = self._program.outputs
        for place, item in zip(places, outputs, strict=True):
            if self.holds(item, place):
                continue
            is_made = _is_register(item) and item.number not in self._program.constants
            kept = self._kept_by(item) if is_made and outputs.count(item) == 1 else []
            if isinstance(place, Slot) and len(kept) == 1 and self._keepers[kept[0]] == 1:
                self._image.emit(Op.MOVE, place, kept[0])
            else:
                self._put(place, item)
        self._release(list(self._keepers.elements()))

    def _put(self, place: Slot | _Number, item: Any) -> None:
        if isinstance(place, Slot):
            self._clone(place, item)
        else:
            self._image.emit(Op.ADD, place.position, self._number(item), ZERO)


def _may_fail_after_update(call: RunPlan, program: Program) -> bool:
    plan, position = call.plan, list(map(id, program.instructions)).index(id(call))
    later = itertools.dropwhile(lambda step: step.writes, plan.steps)
    return any(plan.kernels[step.kernel].checks for step in later) or any(
        isinstance(item, RunPlan) or getattr(item, "record", None) or _has_body(item)
        for item in program.instructions[position + 1 :]
    )


def _is_register(item: Any) -> bool:
    return isinstance(item, Register)


def _has_body(item: Instruction) -> bool:
    return isinstance(item, CallOp) and item.operator.name in CONTROL_FLOW


def _is_size(item: Any) -> bool:
    return isinstance(item, Symbolic) or type(item) is int
