"""A real GPU as a `Driver`, through `cuda.bindings.driver`."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.driver import (
    Buffer,
    Call,
    DeviceError,
    Function,
    Limits,
    MappedBuffer,
    require_gpu,
)

_LOG_BYTES = 4096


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
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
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

    @contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            # On a new thread, torch binds no context until its own first kernel.
            self.call("cuCtxPushCurrent", self._context)
            try:
                yield
            finally:
                self.call("cuCtxPopCurrent")

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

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

    def launch(self, call: Call, stream: int) -> None:
        launch, packed = call.launch, _Packed(self, call)
        shape = (*call.grid, *launch.block, launch.dynamic_shared_bytes)
        self.call("cuLaunchKernel", call.function.handle, *shape, stream, packed.address, 0)

    def graph(self, calls: Sequence[Call]) -> "_CudaGraph":
        # Not from the garbage collector, which may run during a capture that this would break.
        while self._dropped_graphs:
            executable, template = self._dropped_graphs.pop()
            self.call("cuGraphExecDestroy", executable)
            self.call("cuGraphDestroy", template)
        graph = _CudaGraph(self, calls)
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

    def encode(self, mapped: MappedBuffer) -> Any:
        api, described = self.api, mapped.map
        swizzle = f"{described.swizzle_bytes}B" if described.swizzle_bytes else "NONE"
        # A copy only moves bits, so an integer type of the same width serves for any.
        bits = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * described.element_bytes}"
        return self.call(
            "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, bits),
            len(described.shape),
            mapped.buffer.address + described.offset,
            list(map(api.cuuint64_t, described.shape)),
            list(map(api.cuuint64_t, described.strides)),
            list(map(api.cuuint32_t, described.box)),
            [api.cuuint32_t(1)] * len(described.box),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )


cuda_driver = functools.cache(CudaDriver)
"""The one driver of a device, so that all its programs share code, weights and arenas."""


class _Packed:
    """A call's arguments as the driver takes them: an array with a pointer to each value."""

    def __init__(self, driver: CudaDriver, call: Call) -> None:
        count = len(call.arguments)
        self._words, self._maps = (ctypes.c_int64 * (2 * count))(), []
        self.address = ctypes.addressof(self._words)
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, MappedBuffer):
                self._maps.append(driver.encode(argument))
                self._words[position] = self._maps[-1].getPtr()
                continue
            value = argument.address if isinstance(argument, Buffer) else argument
            self._words[count + position] = value
            self._words[position] = self.address + 8 * (count + position)


class _CudaGraph:
    def __init__(self, driver: CudaDriver, calls: Sequence[Call]) -> None:
        self._driver, self._nodes = driver, list[Any]()
        self.template = driver.call("cuGraphCreate", 0)
        self._parameters = list(map(self._node_parameters, calls))
        for call, parameters in zip(calls, self._parameters, strict=True):
            packed, before = _Packed(driver, call), self._nodes[-1:]
            parameters.kernelParams = packed.address
            self._nodes.append(
                driver.call("cuGraphAddKernelNode", self.template, before, len(before), parameters)
            )
        self.executable = driver.call("cuGraphInstantiate", self.template, 0)

    def update(self, position: int, call: Call) -> None:
        packed, parameters = _Packed(self._driver, call), self._parameters[position]
        parameters.kernelParams = packed.address
        node = self._nodes[position]
        self._driver.call("cuGraphExecKernelNodeSetParams", self.executable, node, parameters)

    def launch(self, stream: int) -> None:
        self._driver.call("cuGraphLaunch", self.executable, stream)

    def _node_parameters(self, call: Call) -> Any:
        parameters = self._driver.api.CUDA_KERNEL_NODE_PARAMS()
        parameters.func = call.function.handle
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = call.grid
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.launch.block
        parameters.sharedMemBytes = call.launch.dynamic_shared_bytes
        return parameters
