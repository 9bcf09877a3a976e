"""What the launcher needs from a GPU. `cuda` and `emulator` each provide it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from mlirpipe.errors import Error, InputError
from mlirpipe.runtime.program.plan import Launch, Step, TensorMap

_WITHOUT_A_GPU = (
    'use target="cpu", or name an architecture such as target="sm_80", which compiles with no '
    "GPU and runs on the CPU with emulate=True"
)


class DeviceError(Error):
    """The GPU, its driver or the emulator refused a call or found a fault."""


class Buffer(NamedTuple):
    """A pointer argument. The emulator holds a kernel to its size and rights."""

    address: int
    nbytes: int
    writable: bool


class Limits(NamedTuple):
    capability: int
    """80 for sm_80."""
    cuda_version: tuple[int, int]
    """The newest CUDA release whose PTX the driver understands."""
    shared_bytes: int
    """The most shared memory, static and dynamic, that one block can ask for."""
    multiprocessors: int


class Function(NamedTuple):
    handle: Any
    static_shared_bytes: int
    max_threads: int
    """In one block; below the device's limit when the function needs many registers."""


class MappedBuffer(NamedTuple):
    """A tensor map whose sizes are numbers, and the buffer that it describes."""

    buffer: Buffer
    map: TensorMap


Argument = Buffer | MappedBuffer | int


Values: TypeAlias = Any
"""A ctypes array of words: every size and address that a plan's launches need."""
ZERO = 0
"""The position of a value that is always 0."""


class Pointer(NamedTuple):
    """A `Buffer` whose numbers are positions among the values."""

    base: int
    offset: int
    nbytes: int
    writable: bool


class Mapped(NamedTuple):
    """The map's offset, shape and strides are positions. Its offset is from the pointer's base."""

    pointer: Pointer
    map: TensorMap


class Call(NamedTuple):
    """A launch whose grid and arguments are positions among the values."""

    step: Step
    function: Function
    launch: Launch
    grid: tuple[int, ...]
    arguments: Sequence[Pointer | Mapped | int]


class Graph(Protocol):
    """Calls that are queued one after another, at the host's cost of one."""

    def launch(self, stream: int) -> None:
        """With the values as they are now. Launches that are queued already keep the old ones."""


class Driver(Protocol):
    """One device. Loading and launching happen inside `current()`."""

    device: torch.device
    limits: Limits

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device."""

    def stream(self) -> int:
        """The handle of torch's current stream."""

    def load(self, code: bytes, entries: Sequence[str]) -> list[Function]: ...

    def allow_dynamic_shared(self, function: Function, nbytes: int) -> None: ...

    def upload(self, weight: torch.Tensor) -> torch.Tensor: ...

    def keep_for_stream(self, tensors: Sequence[torch.Tensor]) -> None:
        """Once these are freed, hold their memory until the current stream has done with it."""

    def launch(self, call: Call, values: Values, stream: int) -> None:
        """Here and in a graph, a call whose grid is empty does nothing. Errors name its step."""

    def graph(self, calls: Sequence[Call], values: Values) -> Graph: ...

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a CUDA graph, so that nothing may wait."""

    def time(self, work: Sequence[Callable[[], None]]) -> list[float]:
        """Call each function, and return the seconds that the device spent on its launches."""


def attached_architecture(device: int | None = None) -> str:
    """The architecture of a GPU in this machine, such as `sm_90`."""
    require_gpu()
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise InputError(f"torch finds no CUDA GPU on this machine: {_WITHOUT_A_GPU}")
