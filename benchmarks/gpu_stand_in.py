"""Stands in for CUDA's driver library, so that the real launcher runs with no GPU.

Each call is held to the real binding's signature, or from native code, to that in cuda.h.
Parameters are read from the packed memory, as the driver reads them, and recorded. Nothing is
computed.
"""

import contextlib
import ctypes
import inspect
import re
import struct
from unittest import mock

import torch
from cuda.bindings import driver as api

from mlirpipe.runtime.gpu.cuda import CudaDriver

_SUCCESS = api.CUresult.CUDA_SUCCESS
_WITHOUT_RESULTS = (
    "cuInit cuCtxPushCurrent cuCtxPopCurrent cuFuncSetAttribute cuGraphDestroy cuGraphExecDestroy"
)
_POINTER, _UINT = ctypes.c_void_p, ctypes.c_uint32
_UINTS, _WORDS = ctypes.POINTER(_UINT), ctypes.POINTER(ctypes.c_uint64)
C_PARAMETERS = {
    "cuGraphExecKernelNodeSetParams": (ctypes.c_uint64, ctypes.c_uint64, _POINTER),
    "cuGraphNodeSetEnabled": (ctypes.c_uint64, ctypes.c_uint64, _UINT),
    "cuTensorMapEncodeTiled": (
        _POINTER,
        _UINT,
        _UINT,
        _POINTER,
        _WORDS,
        _WORDS,
        _UINTS,
        _UINTS,
        *[_UINT] * 4,
    ),
}
_RETURNS_ZERO = ctypes.CDLL("libm.so.6").fegetround
"""Native code that takes no time."""


class StandIn:
    """With `records` off, it does as little as it can, for timing the launcher."""

    def __init__(self, records=True):
        self.records, self.stream, self.is_capturing, self.failing = records, 7, False, None
        self.calls, self.launched = [], []
        """Each call's name and arguments; and each kernel's stream, grid and parameters."""
        self.tensor_maps = []
        """Each one's address, shape, strides and box. As a parameter, it is its position here."""
        self._disabled, self._callbacks = set(), []
        self._modules, self._functions, self._graphs = [], [None], []

    @contextlib.contextmanager
    def installed(self):
        """Gives a `CudaDriver` of an H100 whose tensors are on the CPU."""
        functions = dict.fromkeys(_WITHOUT_RESULTS.split(), lambda *_: ())
        functions |= {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}
        bindings = {name: self._binding(name, function) for name, function in functions.items()}
        stand_ins = {
            "is_available": lambda: True,
            "device": lambda _: contextlib.nullcontext(),
            "current_stream": lambda _: None,
            "is_current_stream_capturing": lambda: self.is_capturing,
        }
        with (
            mock.patch.multiple(api, **bindings),
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch.Tensor, "record_stream"),
            mock.patch.object(
                torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, create=True
            ),
        ):
            driver = CudaDriver(torch.device("cuda", 0))
            driver.device = torch.device("cpu")
            yield driver

    def _binding(self, name, function):
        signature = inspect.signature(getattr(api, name))

        def call(*arguments):
            if self.records:
                self.calls.append((name, signature.bind(*arguments).arguments))
            results = function(*arguments)
            status = api.CUresult.CUDA_ERROR_INVALID_PTX if name == self.failing else _SUCCESS
            return status, *results

        return call

    def count(self, name):
        return sum(called == name for called, _ in self.calls)

    def cuDeviceGet(self, index):
        return (index,)

    def cuDevicePrimaryCtxRetain(self, _device):
        return (api.CUcontext(1),)

    def cuDriverGetVersion(self):
        return (12080,)

    def cuDeviceGetAttribute(self, key, _device):
        return (
            {"MAJOR": 9, "MINOR": 0, "COUNT": 132, "OPTIN": 227 * 1024}[
                key.name.rpartition("_")[2]
            ],
        )

    def cuModuleLoadDataEx(self, image, _count, _options, values):
        values[0][:12] = b"ptxas: wrong"
        self._modules.append(image.decode())
        return (api.CUmodule(len(self._modules)),)

    def cuModuleGetFunction(self, module, name):
        header = re.search(
            rf"\.entry {name.decode()}\((.*?)\)", self._modules[int(module) - 1], re.S
        )
        self._functions.append(header[1].count(".param"))
        return (api.CUfunction(len(self._functions) - 1),)

    def cuFuncGetAttribute(self, key, _function):
        return (1024 if "THREADS" in key.name else 0,)

    def cuGetProcAddress(self, symbol, _version, _flags):
        name = symbol.decode()

        def call(*arguments):
            self.calls.append((name, arguments))
            is_valid = name != self.failing and getattr(self, f"_{name}")(*arguments)
            return (_SUCCESS if is_valid else api.CUresult.CUDA_ERROR_INVALID_VALUE).value

        self._callbacks.append(ctypes.CFUNCTYPE(_UINT, *C_PARAMETERS[name])(call))
        function = self._callbacks[-1] if self.records else _RETURNS_ZERO
        return ctypes.cast(function, _POINTER).value, 0

    def _cuTensorMapEncodeTiled(self, result, _type, rank, address, shape, strides, box, *_rest):
        shape, strides = shape[:rank], strides[: rank - 1]
        ctypes.memmove(result, struct.pack("q", len(self.tensor_maps)), 8)
        self.tensor_maps.append((address, shape, strides, box[:rank]))
        return result % 64 == 0 and all(shape) and not any(n % 16 for n in (address, *strides))

    def _cuGraphExecKernelNodeSetParams(self, graph, position, address):
        node = self._node(api.CUDA_KERNEL_NODE_PARAMS(address))
        self._graphs[graph - 1][position] = node
        return all(node[0])

    def _cuGraphNodeSetEnabled(self, graph, position, is_enabled):
        (self._disabled.discard if is_enabled else self._disabled.add)((graph, position))
        return True

    def _parameters(self, function, address):
        if not self.records:
            return None
        pointers = (ctypes.POINTER(ctypes.c_int64) * self._functions[int(function)]).from_address(
            address
        )
        return [pointer[0] for pointer in pointers]

    def cuLaunchKernel(self, function, x, y, z, *rest):
        stream, address, _extra = rest[-3:]
        if self.records:
            self.launched.append((stream, (x, y, z), self._parameters(function, address)))
        return ()

    def _node(self, node):
        grid = node.gridDimX, node.gridDimY, node.gridDimZ
        return grid, self._parameters(node.func, node.kernelParams)

    def cuGraphCreate(self, _flags):
        self._graphs.append([])
        return (len(self._graphs),)

    def cuGraphAddKernelNode(self, graph, before, count, node):
        nodes = self._graphs[graph - 1]
        assert (before, count) == ([len(nodes) - 1][: len(nodes)], len(before))
        nodes.append(self._node(node))
        assert all(nodes[-1][0])
        return (len(nodes) - 1,)

    def cuGraphInstantiate(self, graph, _flags):
        return (graph,)

    def cuGraphLaunch(self, graph, stream):
        if self.records:
            nodes = enumerate(self._graphs[graph - 1])
            self.launched += [(stream, *x) for n, x in nodes if (graph, n) not in self._disabled]
        return ()
