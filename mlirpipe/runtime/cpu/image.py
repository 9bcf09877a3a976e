"""Writes the words that the native interpreter reads: instructions, numbers and failures."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlirpipe.errors import Error, InputError
from mlirpipe.runtime.cpu.native import layout as native
from mlirpipe.runtime.cpu.native.layout import Op
from mlirpipe.runtime.program.program import Layout
from mlirpipe.sizes import Atom, Floor, Largest, Size, Symbol, terms_of

DTYPES = {
    **{f"int{bits}": (native.INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (native.UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (native.FLOAT, bits) for bits in (16, 32, 64)},
    **{"bfloat16": (native.BFLOAT, 16), "bool": (native.BOOL, 8)},
}
"""Those whose elements native code can read."""
_ONE_LANE = 1 << 16
_kinds: dict[tuple[str, str], int] = {}


def kind_of(dtype: str, device: str) -> int:
    """The word for a dtype and a device. Unusual ones get a number that is for this process."""
    if (dtype, device) not in _kinds:
        name, _, number = device.partition(":")
        kind = hash((dtype, device)) << 16 & (1 << 62) - 1 | 0xFF
        if dtype in DTYPES and name in ("cpu", "cuda"):
            code, bits = DTYPES[dtype]
            place = (native.CPU if name == "cpu" else native.CUDA) << native.DEVICE_SHIFT
            place |= int(number or 0) << native.DEVICE_NUMBER_SHIFT
            kind = code | bits << 8 | _ONE_LANE | place
        _kinds[dtype, device] = kind
    return _kinds[dtype, device]


def names_of(kind: int) -> tuple[str, str]:
    """The inverse of `kind_of`."""
    return next(names for names, known in list(_kinds.items()) if known == kind)


@dataclass(eq=False)
class Slot:
    """A place for a tensor in the frame."""

    number: int
    is_for_host: bool = False
    """Whether it is returned or passed to PyTorch. Then the host makes it, which spares a copy."""
    base: "Slot | None" = None

    def give_to_host(self) -> "Slot":
        self.is_for_host = True
        if self.base:
            self.base.give_to_host()
        return self


Operand = int | Slot | Callable[[], int]
"""A function is asked for its word once all instructions are written."""


class ImageWriter:
    def __init__(self) -> None:
        self.code: list[Operand] = []
        self.initial: list[Any] = [0, 1, 0, 0]
        """The frame's first values. A host may put in stand-ins for addresses."""
        self.failures: list[tuple[type[Exception], str]] = [
            (Error, ""),
            (Error, "the program needs PyTorch for this call"),
            (MemoryError, "there is not enough memory for a call of these sizes"),
            (InputError, "for these sizes, the program would divide by one that is not positive"),
        ]
        """By number, starting with those of `native.Failure`."""
        self._constants: dict[Hashable, int] = {0: native.ZERO, 1: native.ONE}
        self._slots, self.rank = 0, 0
        """For how many dims each tensor of the frame has room."""

    def emit(self, op: Op, *operands: Operand) -> None:
        self.code += [op, 2 + len(operands), *operands]

    def constant(self, value: Hashable) -> int:
        if value not in self._constants:
            self._constants[value] = len(self.initial)
            self.initial.append(value)
        return self._constants[value]

    def variables(self, count: int = 1) -> int:
        """The position of the first."""
        self.initial += [0] * count
        return len(self.initial) - count

    def compute(self, op: Op, *operands: Operand) -> int:
        self.emit(op, result := self.variables(), *operands)
        return result

    def fold(self, op: Op, positions: Iterable[int]) -> int:
        result, *others = positions
        for position in others:
            result = self.compute(op, result, position)
        return result

    def slot(self, base: Slot | None = None) -> Slot:
        self._slots += 1
        return Slot(self._slots - 1, base=base)

    def failure(self, text: str, kind: type[Exception] = InputError) -> int:
        self.failures.append((kind, text))
        return len(self.failures) - 1

    def jump_ahead(self, unless: int) -> Callable[[], None]:
        """Returns the function to call where it lands."""
        start = len(self.code)
        self.emit(Op.JUMP, unless, 0)
        return lambda: self.code.__setitem__(start + 3, len(self.code) - start)

    def layout(self, spec: Layout, sizes: "Sizes") -> list[int]:
        self.rank = max(self.rank, len(spec.shape))
        dims = (sizes[n] for pair in zip(spec.shape, spec.strides, strict=True) for n in pair)
        return [kind_of(spec.dtype, spec.device), len(spec.shape), *dims]

    def finish(self) -> tuple[list[int], dict[str, int]]:
        """The code, and the fields of `native.Image` that are not addresses."""
        first, each = len(self.initial), native.Tensor.WORDS + 2 * self.rank
        code = [
            first + x.number * each if isinstance(x, Slot) else x if isinstance(x, int) else x()
            for x in self.code
        ]
        code.append(0)  # The interpreter reads a first operand even where there is none.
        counts = {"value_count": first + self._slots * each}
        return code, counts | {"first_tensor": first, "tensor_words": each}


class Sizes(dict[Any, int]):
    """The position of each size's value. The first to ask for one has its instructions written."""

    def __init__(self, image: ImageWriter, symbols: Mapping[int, int]) -> None:
        self.image, self.symbols = image, dict(symbols)

    def inner(self, sizes: Sequence[Size]) -> "Sizes":
        """For a plan or a kernel, whose own symbols stand for these."""
        return Sizes(self.image, dict(enumerate(self[size] for size in sizes)))

    def __missing__(self, size: Size) -> int:
        image = self.image
        if isinstance(size, int):
            self[size] = image.constant(int(size))
            return self[size]
        terms = []
        for monomial, factor in terms_of(size).items():
            factors = [*map(self._atom, monomial), *[self[factor]] * (factor != 1 or not monomial)]
            terms.append(image.fold(Op.MULTIPLY, factors))
        self[size] = image.fold(Op.ADD, terms)
        return self[size]

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self.symbols[atom.number]
        if atom not in self and isinstance(atom, Floor):
            self[atom] = self.image.compute(Op.FLOOR, self[atom.numerator], self[atom.divisor])
        elif atom not in self and isinstance(atom, Largest):
            self[atom] = self.image.fold(Op.LARGER, [self[part] for part in atom.parts])
        return self[atom]
