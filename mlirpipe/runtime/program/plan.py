"""What the compiler hands the runtime for one compiled subgraph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from mlirpipe.errors import OutOfRangeError
from mlirpipe.sizes import Size

Tensors = Sequence[Any]
"""torch's."""

ALIGNMENT = 256
"""Bytes to which the arena, and every slot in it, is aligned."""

CPU_ENTRY = "entry"
"""The function of a CPU kernel: `entry(pointers, thread_scratch, phase, first, end)`.

It does those iterations of that phase, and returns how many the phase has. A kernel with no
`phases` shares out its own work: `entry(pointers, thread_scratch, thread, threads, claims)`.
"""


@dataclass(frozen=True)
class Scalar:
    """A 64-bit parameter of a GPU function."""

    value: Size


@dataclass(frozen=True)
class TensorMap:
    """A parameter that describes one of the step's slots to Hopper's copy engine (TMA).

    Dims are in CUDA's order, the contiguous one first. Elements outside `shape` read as zeros.
    """

    slot: int
    offset: Size
    """Of the first element, in bytes, as are `strides`, which leave out the contiguous dim."""
    element_bytes: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    """The shape that one copy moves."""
    swizzle_bytes: int


@dataclass(frozen=True)
class Launch:
    """One launch of a GPU function."""

    entry: str
    grid: tuple[Size, Size, Size]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    arguments: tuple[int | Scalar | TensorMap, ...]
    """A pointer is given as its position among the step's slots; the status word follows them."""
    is_persistent: bool | None = None
    """If so, it is launched with no more blocks than the GPU runs at once."""


@dataclass(frozen=True)
class LibraryCall:
    """A batched matmul that is left to the vendor's library, through `torch.bmm`."""

    dtype: str
    """`tf32` is f32 that may be rounded for tensor cores."""
    operands: tuple[tuple[int, tuple[Size, ...], tuple[Size, ...]], ...]
    """Left, right and result: which of the step's slots, its shape, and its strides in elements."""


@dataclass(frozen=True)
class KernelCode:
    """One kernel as the machine runs it.

    It takes a pointer for each slot of a step, one to an int32 status word, and then the values of
    its own symbols. A failed check stores its position in `checks`, counted from 1, in that word.
    """

    code: bytes
    """An object file for the CPU, PTX for a GPU."""
    checks: tuple[str, ...] = ()
    workspace_bytes: tuple[Size, ...] = ()
    """Buffers for what passes between its stages. They follow its results."""
    thread_scratch_bytes: Size = 0
    """CPU only: private memory that each thread needs."""
    launches: tuple[Launch, ...] = ()
    """GPU only: run in this order."""
    library: LibraryCall | None = None
    """GPU only: runs before the launches."""
    phases: tuple[int, ...] = ()
    """CPU only: for each of its loops, into how many chunks a thread's share is cut."""
    features: tuple[str, ...] = ()
    """CPU only: those that it uses beyond its target's. Its plan lists them too."""


@dataclass(frozen=True)
class Slot:
    """A dense, row-major buffer. A bool takes one byte. One that is never touched may be empty."""

    space: Literal["input", "output", "weight", "arena"]
    position: Size
    """Which input, output or weight; in the arena, the offset in bytes."""
    nbytes: Size


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    kernel: str
    reads: tuple[Slot, ...]
    writes: tuple[Slot, ...]
    """The kernel's results, then its workspace. An update has none: it changes its first read."""
    scopes: tuple[str, ...] = ()
    """The scope that does the most work comes first."""
    flops: Size | None = None
    sizes: tuple[Size, ...] = ()
    """The values of the kernel's symbols. Like all of a step's sizes, they are in the plan's."""
    overlaps: int = 0
    """How many of the steps just before it may still be running."""
    alternatives: "tuple[Alternative, ...]" = ()
    """The first that holds for a call's sizes is done in its place."""
    reduced_flops: tuple[Size, ...] = ()
    """If it has several scopes, the flops of each one's reductions, such as matmuls."""
    lines: tuple[str, ...] = ()
    """`site file:line` for each site in the line table of the kernel's code, the busiest first."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.reads + self.writes

    def __str__(self) -> str:
        place = f" in {self.scopes[0] or 'the model itself'}" if self.scopes else ""
        return f"kernel {self.kernel}{place}"


@dataclass(frozen=True)
class Alternative:
    """The same call of a kernel, with a schedule for sizes at which no margin is negative."""

    margins: tuple[Size, ...]
    step: Step


@dataclass(frozen=True)
class Plan:
    """Kernels, the order to call them in, and where their operands live."""

    target: str
    """`cpu`, or a GPU architecture such as `sm_80`."""
    features: tuple[str, ...]
    """CPU features that the code uses, as LLVM spells them."""
    kernels: dict[str, KernelCode]
    steps: tuple[Step, ...]
    weights: tuple[Any, ...]
    """Folded and packed, on the CPU: torch's tensors, or `Stored` in a loaded program."""
    arena_bytes: Size

    def raise_failed_check(self, status_words: Sequence[int]) -> None:
        """Report the first step, if any, whose status word is set."""
        for step, failed in zip(self.steps, status_words, strict=True):
            if failed:
                raise OutOfRangeError(f"{self.kernels[step.kernel].checks[failed - 1]} ({step})")


class Executor(Protocol):
    """Runs a plan. Safe to call from several threads."""

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        """Fill `outputs`. The caller has checked shapes and dtypes, and all are contiguous.

        `sizes` has the values of the plan's symbols.
        """

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        """As `run`, and return the seconds that each step took."""
