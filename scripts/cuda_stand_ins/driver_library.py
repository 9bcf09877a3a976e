"""The stand-in for the driver, between the real bindings and the emulator."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_uint, c_uint64
from typing import Any

from captures import LIBRARY, for_c, record
from cuda.bindings import driver as api
from gpu_stand_in import C_PARAMETERS, StandIn

from mlirpipe.runtime.cpu.native.language import array
from mlirpipe.runtime.gpu.cuda import CudaDriver
from mlirpipe.runtime.gpu.driver import Call, Function, Mapped, Pointer, Values
from mlirpipe.runtime.gpu.emulator import EmulatedDriver

_HANDLE = c_uint64
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    # The type of the result, which C takes a pointer to before the others; then the parameters.
    "cuInit": (None, c_uint),
    "cuDriverGetVersion": (c_int,),
    "cuDeviceGet": (c_int, c_int),
    "cuDeviceGetAttribute": (c_int, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxPushCurrent": (None, _HANDLE),
    "cuCtxPopCurrent": (None,),
    "cuModuleLoadDataEx": (_HANDLE, c_char_p, c_uint, _HANDLE, _HANDLE),
    "cuModuleGetFunction": (_HANDLE, _HANDLE, c_char_p),
    "cuFuncGetAttribute": (c_int, c_int, _HANDLE),
    "cuFuncSetAttribute": (None, _HANDLE, c_int, c_int),
    "cuLaunchKernel": (None, _HANDLE, *[c_uint] * 7, *[_HANDLE] * 3),
    "cuGraphCreate": (_HANDLE, c_uint),
    "cuGraphAddKernelNode": (_HANDLE, _HANDLE, _HANDLE, c_uint64, _HANDLE),
    "cuGraphInstantiateWithFlags": (_HANDLE, _HANDLE, c_uint64),
    "cuGraphLaunch": (None, _HANDLE, _HANDLE),
    "cuGraphDestroy": (None, _HANDLE),
    "cuGraphExecDestroy": (None, _HANDLE),
}


class _Emulating(StandIn):
    """Its methods take C's arguments. Launches are held to the calls that they were packed from."""

    def __init__(self) -> None:
        super().__init__()
        self.packed_from: dict[int, tuple[Call, Values]] = {}
        """By the address of a launch's parameters. The emulator needs each buffer's size."""
        self._emulator, self._loaded = EmulatedDriver("sm_90a"), dict[int, Function]()
        self._contexts = 0

    def cuInit(self, _flags: int) -> tuple[()]:
        assert not LIBRARY.stand_in_start(), "CUDA was used before a fork"
        return ()

    def cuCtxPushCurrent(self, _context: int) -> tuple[()]:
        self._contexts += 1
        return ()

    def cuCtxPopCurrent(self) -> tuple[()]:
        self._contexts -= 1
        return ()

    def cuDeviceGetAttribute(self, key: int, device: int) -> tuple[int]:
        return super().cuDeviceGetAttribute(api.CUdevice_attribute(key), device)

    def cuModuleLoadDataEx(self, image: bytes, *_options: int) -> tuple[Any]:
        assert self._contexts, "no context is current"
        return super().cuModuleLoadDataEx(image, 0, [], [bytearray()])

    def cuModuleGetFunction(self, module: int, name: bytes) -> tuple[Any]:
        (handle,) = super().cuModuleGetFunction(module, name)
        code = self._modules[module - 1].encode()
        (self._loaded[int(handle)],) = self._emulator.load(code, [name.decode()])
        return (handle,)

    def cuFuncGetAttribute(self, key: int, handle: int) -> tuple[int]:
        function, name = self._loaded[handle], api.CUfunction_attribute(key).name
        return (function.max_threads if "THREADS" in name else function.static_shared_bytes,)

    def cuFuncSetAttribute(self, handle: int, _key: int, nbytes: int) -> tuple[()]:
        self._emulator.allow_dynamic_shared(self._loaded[handle], nbytes)
        return ()

    def cuGraphAddKernelNode(self, graph: int, before: int, count: int, node: int) -> tuple[int]:
        nodes = list((_HANDLE * count).from_address(before))
        return super().cuGraphAddKernelNode(graph, nodes, count, api.CUDA_KERNEL_NODE_PARAMS(node))

    cuGraphInstantiateWithFlags = StandIn.cuGraphInstantiate

    def cuGraphDestroy(self, _graph: int) -> tuple[()]:
        return ()

    cuGraphExecDestroy = cuGraphDestroy

    def _parameters(self, function: Any, address: int) -> Any:
        return int(function), super()._parameters(function, address), self.packed_from[address]

    def run_what_was_launched(self) -> None:
        launched, self.launched, self.calls = self.launched, [], []
        for stream, grid, (function, words, (call, values)) in launched:
            assert self._contexts, "no context is current"
            assert list(grid) == [values[n] for n in call.grid], f"{call.step} has a stale grid"
            for word, wanted in zip(words, call.arguments, strict=True):
                assert self._is_packed(word, wanted, values), f"{call.step} has a stale parameter"
                pointer = wanted.pointer if isinstance(wanted, Mapped) else wanted
                assert _is_on_device(pointer, values), f"{call.step} is given the host's memory"
            emulated = call._replace(function=self._loaded[function])
            work = functools.partial(self._emulator.launch, emulated, array(values), stream)
            record(work, stream)
            work()

    def _is_packed(self, word: int, wanted: Pointer | Mapped | int, values: Values) -> bool:
        if isinstance(wanted, Pointer):
            return word == values[wanted.base] + values[wanted.offset]
        if isinstance(wanted, int):
            return word == values[wanted]
        pointer, described = wanted
        dims = ([values[n] for n in each] for each in (described.shape, described.strides))
        start = values[pointer.base] + values[described.offset]
        return self.tensor_maps[word] == (start, *dims, list(described.box))


def _is_on_device(argument: Pointer | int, values: Values) -> bool:
    if isinstance(argument, int) or not values[argument.nbytes]:
        return True
    start, nbytes = values[argument.base] + values[argument.offset], values[argument.nbytes]
    return bool(LIBRARY.stand_in_is_on_device(c_uint64(start), c_uint64(nbytes)))


def _in_c(stand_in: _Emulating, name: str) -> int:
    result, *parameters = _SIGNATURES[name]

    def call(*arguments: Any) -> None:
        for value in getattr(stand_in, name)(*arguments[bool(result) :]):
            arguments[0][0] = int(value)
        stand_in.run_what_was_launched()

    return for_c(call, [ctypes.POINTER(result), *parameters] if result else parameters)


def install() -> None:
    stand_in, pack = _Emulating(), CudaDriver.parameters

    def parameters(driver: CudaDriver, calls: Sequence[Call], values: Values) -> Any:
        packed = pack(driver, calls, values)
        for node, call in zip(packed.of_nodes, calls, strict=True):
            stand_in.packed_from[node.kernelParams] = call, values
        return packed

    def find(symbol: bytes) -> int | None:
        if (name := symbol.decode()) in C_PARAMETERS:
            return stand_in.cuGetProcAddress(symbol, 0, 0)[0]
        return _in_c(stand_in, name) if name in _SIGNATURES else None

    CudaDriver.parameters = parameters
    LIBRARY.kept = callback = ctypes.CFUNCTYPE(ctypes.c_void_p, c_char_p)(find)
    address = ctypes.cast(callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(LIBRARY, "stand_in_find").value = address
