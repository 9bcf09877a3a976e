"""What the launcher needs from a GPU, and the CUDA driver as one way of providing it."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from mlirpipe.errors import Error, InputError
from mlirpipe.runtime.plan import Launch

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


class Function(NamedTuple):
    handle: Any
    static_shared_bytes: int
    max_threads: int
    """In one block; below the device's limit when the function needs many registers."""


class Driver(Protocol):
    """One device. Loading and launching happen inside `current()`."""

    device: torch.device
    limits: Limits

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device."""

    def load(self, code: bytes, entries: Sequence[str]) -> list[Function]: ...

    def allow_dynamic_shared(self, function: Function, nbytes: int) -> None: ...

    def launch(self, function: Function, launch: Launch, buffers: Sequence[Buffer]) -> None:
        """Queue one launch on torch's current stream."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a CUDA graph, so that nothing may wait."""

    def time(self, work: Sequence[Callable[[], None]]) -> list[float]:
        """Call each function, and return the seconds that the device spent on its launches."""


def attached_architecture(device: torch.device | None = None) -> str:
    """The architecture of a GPU in this machine, such as `sm_90`."""
    require_gpu()
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise InputError(f"torch finds no CUDA GPU on this machine: {_WITHOUT_A_GPU}")


class CudaDriver:
    """A real GPU, in the primary context, which is also torch's."""

    def __init__(self, device: torch.device | None = None) -> None:
        require_gpu()
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise InputError("running on a GPU needs `pip install mlirpipe[cuda]`") from error
        self._api = driver
        index = getattr(device, "index", None)
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", self.device.index)
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._modules: list[Any] = []
        weakref.finalize(self, _unload, driver, self._context, self._modules).atexit = False

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call("cuDeviceGetAttribute", key, handle)

        version = self._call("cuDriverGetVersion")
        self.limits = Limits(
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            (version // 1000, version % 1000 // 10),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def _call(self, name: str, *arguments: Any) -> Any:
        """Every binding returns a status, then its result if it has one."""
        status, *results = getattr(self._api, name)(*arguments)
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"{name} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            # On a new thread, torch binds no context until its own first kernel.
            self._call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self._call("cuCtxPopCurrent")

    def load(self, code: bytes, entries: Sequence[str]) -> list[Function]:
        module = self._call("cuModuleLoadData", code + b"\0")
        self._modules.append(module)
        handles = [self._call("cuModuleGetFunction", module, entry.encode()) for entry in entries]
        keys = self._api.CUfunction_attribute
        return [
            Function(
                handle,
                self._call("cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle),
                self._call(
                    "cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle
                ),
            )
            for handle in handles
        ]

    def allow_dynamic_shared(self, function: Function, nbytes: int) -> None:
        key = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function.handle, key, nbytes)

    def launch(self, function: Function, launch: Launch, buffers: Sequence[Buffer]) -> None:
        # Asked for each time: graph capture works by making another stream the current one.
        stream = self._api.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        parameters = (tuple(b.address for b in buffers), (ctypes.c_void_p,) * len(buffers))
        shape = (*launch.grid, *launch.block, launch.dynamic_shared_bytes)
        self._call("cuLaunchKernel", function.handle, *shape, stream, parameters, 0)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def time(self, work: Sequence[Callable[[], None]]) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(work) + 1)]
        events[0].record()
        for queue, event in zip(work, events[1:], strict=True):
            queue()
            event.record()
        events[-1].synchronize()
        return [events[i].elapsed_time(events[i + 1]) / 1000 for i in range(len(work))]


def _unload(api: Any, context: Any, modules: list[Any]) -> None:
    """Runs from the garbage collector, where an error has nobody to go to."""
    if api.cuCtxPushCurrent(context)[0] != api.CUresult.CUDA_SUCCESS:
        return
    for module in modules:
        api.cuModuleUnload(module)
    api.cuCtxPopCurrent()
