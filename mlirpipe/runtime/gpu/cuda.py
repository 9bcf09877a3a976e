"""A real GPU as a `Driver`, through `cuda.bindings.driver`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.driver import Call, DeviceError, Function, Limits, Values, require_gpu
from mlirpipe.runtime.gpu.records import DRIVER_FUNCTIONS, Parameters

_LOG_BYTES = 4096
_ABI = 12000
"""The release of CUDA whose versions of the driver's functions native code calls."""


class CudaDriver:
    """Works in the device's primary context, which is also torch's.

    Code is never unloaded: a CUDA graph that someone has captured may still launch it.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        require_gpu()
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise InputError("running on a GPU needs `pip install mlirpipe[cuda]`") from error
        self.api = driver
        index = getattr(device, "index", None)
        self._index = torch.cuda.current_device() if index is None else index
        self.device = torch.device("cuda", self._index)
        self.call("cuInit", 0)
        handle = self.call("cuDeviceGet", self.device.index)
        self._context = self.call("cuDevicePrimaryCtxRetain", handle)
        self._modules: dict[bytes, Any] = {}
        self._dropped_graphs: list[tuple[Any, Any]] = []

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self.call("cuDeviceGetAttribute", key, handle)

        version = self.call("cuDriverGetVersion")
        self.limits = Limits(
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            (version // 1000, version % 1000 // 10),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("MULTIPROCESSOR_COUNT"),
        )

    def call(self, name: str, *arguments: Any) -> Any:
        """Every binding returns a status, which is 0 for success, then its result if it has one."""
        status, *results = getattr(self.api, name)(*arguments)
        if status:
            raise DeviceError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def current(self) -> "_Current":
        return _Current(self, self._context)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def load(self, code: bytes, entries: Sequence[str]) -> list[Function]:
        if code not in self._modules:
            self._modules[code] = self._load_module(code)
        module, keys = self._modules[code], self.api.CUfunction_attribute
        wanted = (
            keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            keys.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        )
        handles = [self.call("cuModuleGetFunction", module, entry.encode()) for entry in entries]
        return [
            Function(handle, *(self.call("cuFuncGetAttribute", key, handle) for key in wanted))
            for handle in handles
        ]

    def _load_module(self, code: bytes) -> Any:
        log, keys = bytearray(_LOG_BYTES), self.api.CUjit_option
        options = [keys.CU_JIT_ERROR_LOG_BUFFER, keys.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return self.call("cuModuleLoadDataEx", code + b"\0", 2, options, [log, len(log)])
        except DeviceError as error:
            reason = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise DeviceError(f"{error}: {reason}" if reason else str(error)) from None

    def allow_dynamic_shared(self, function: Function, nbytes: int) -> None:
        key = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function.handle, key, nbytes)

    def upload(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.device)

    def keep_for_stream(self, tensors: Sequence[torch.Tensor]) -> None:
        stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            tensor.record_stream(stream)

    def launch(self, call: Call, values: Values, stream: int) -> None:
        grid = [values[position] for position in call.grid]
        if not all(grid):
            return
        parameters = self.parameters([call], values)
        shape = (*grid, *call.launch.block, call.launch.dynamic_shared_bytes)
        address = parameters.of_nodes[0].kernelParams
        try:
            self.call("cuLaunchKernel", call.function.handle, *shape, stream, address, 0)
        except DeviceError as error:
            raise DeviceError(f"{call.step}: {error}") from None

    def parameters(self, calls: Sequence[Call], values: Values) -> Parameters:
        parameters = Parameters(self.api, self._functions, calls)
        parameters.refresh(values)
        return parameters

    @functools.cached_property
    def _functions(self) -> dict[str, int]:
        return {
            field: int(self.call("cuGetProcAddress", name.encode(), _ABI, 0))
            for field, name in DRIVER_FUNCTIONS.items()
        }

    def graph(self, calls: Sequence[Call], values: Values) -> "_CudaGraph":
        # Not from the garbage collector, which may run during a capture that this would break.
        while self._dropped_graphs:
            executable, template = self._dropped_graphs.pop()
            self.call("cuGraphExecDestroy", executable)
            self.call("cuGraphDestroy", template)
        graph = _CudaGraph(self, calls, values)
        weakref.finalize(graph, self._dropped_graphs.append, (graph.executable, graph.template))
        return graph

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def time(self, work: Sequence[Callable[[], None]]) -> list[float]:
        """Inside one graph: between launches from Python, an event would measure Python."""
        events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(work) + 1)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._timing_stream):
            torch.cuda.current_blas_handle()  # It cannot be created during a capture.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                events[0].record()
                for queue, event in zip(work, events[1:], strict=True):
                    queue()
                    event.record()
            finally:
                graph.capture_end()
        graph.replay()
        torch.cuda.current_stream(self.device).synchronize()
        return [events[i].elapsed_time(events[i + 1]) / 1000 for i in range(len(work))]

    @functools.cached_property
    def _timing_stream(self) -> Any:
        """The default stream cannot be captured."""
        return torch.cuda.Stream(self.device)


cuda_driver = functools.cache(CudaDriver)
"""The one driver of a device, so that all its programs share code, weights and arenas."""


class _Current:
    """A class, since `contextmanager` would add microseconds to each call."""

    def __init__(self, driver: CudaDriver, context: Any) -> None:
        self._driver, self._context = driver, context
        self._device = torch.cuda.device(driver.device.index)

    def __enter__(self) -> None:
        self._device.__enter__()
        try:  # On a new thread, torch binds no context until its own first kernel.
            self._driver.call("cuCtxPushCurrent", self._context)
        except BaseException:
            self._device.__exit__(None, None, None)
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._driver.call("cuCtxPopCurrent")
        finally:
            self._device.__exit__(None, None, None)


class _CudaGraph:
    def __init__(self, driver: CudaDriver, calls: Sequence[Call], values: Values) -> None:
        self._driver, self._values, self._refreshed_for = driver, values, b""
        self._parameters = driver.parameters(calls, values)
        # An update names its node by the template's, so that is kept.
        self.template, nodes = driver.call("cuGraphCreate", 0), list[Any]()
        for parameters in self._parameters.of_nodes:
            before = nodes[-1:]
            nodes.append(
                driver.call("cuGraphAddKernelNode", self.template, before, len(before), parameters)
            )
        self.executable = driver.call("cuGraphInstantiate", self.template, 0)
        self._parameters.attach(self.executable, nodes)

    def launch(self, stream: int) -> None:
        # torch's allocator often gives a call the addresses that the last one had.
        if (values := bytes(self._values)) != self._refreshed_for:
            self._refreshed_for = b""
            self._parameters.refresh(self._values)
            self._refreshed_for = values
        self._driver.call("cuGraphLaunch", self.executable, stream)
