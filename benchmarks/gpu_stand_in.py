"""Stands in for CUDA's driver library, so that the real launcher runs with no GPU.

Each call is held to the real binding's signature. Parameters are read from the packed memory, as
the driver reads them, and recorded. Nothing is computed.
"""

import contextlib
import ctypes
import inspect
import re
from types import SimpleNamespace
from unittest import mock

import torch
from cuda.bindings import driver as api

from mlirpipe.runtime.gpu.cuda import CudaDriver

_SUCCESS = api.CUresult.CUDA_SUCCESS
_WITHOUT_RESULTS = (
    "cuInit cuCtxPushCurrent cuCtxPopCurrent cuFuncSetAttribute cuGraphDestroy cuGraphExecDestroy"
)


class StandIn:
    """With `records` off, it does as little as it can, for timing the launcher."""

    def __init__(self, records=True):
        self.records, self.stream, self.is_capturing, self.failing = records, 7, False, None
        self.calls, self.launched = [], []
        """Each call's name and arguments; and each kernel's stream, grid and parameters."""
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
            "current_stream": lambda _: SimpleNamespace(cuda_stream=self.stream),
            "is_current_stream_capturing": lambda: self.is_capturing,
        }
        with (
            mock.patch.multiple(api, **bindings),
            mock.patch.multiple(torch.cuda, **stand_ins),
            mock.patch.object(torch.Tensor, "record_stream"),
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

    def cuTensorMapEncodeTiled(self, *_arguments):
        return (api.CUtensorMap(),)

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
        return (len(self._graphs) - 1,)

    def cuGraphAddKernelNode(self, graph, before, count, node):
        nodes = self._graphs[graph]
        assert (before, count) == ([len(nodes) - 1][: len(nodes)], len(before))
        nodes.append(self._node(node))
        return (len(nodes) - 1,)

    def cuGraphInstantiate(self, graph, _flags):
        return (graph,)

    def cuGraphExecKernelNodeSetParams(self, graph, position, node):
        if self.records:
            self._graphs[graph][position] = self._node(node)
        return ()

    def cuGraphLaunch(self, graph, stream):
        if self.records:
            self.launched += [(stream, *node) for node in self._graphs[graph]]
        return ()
