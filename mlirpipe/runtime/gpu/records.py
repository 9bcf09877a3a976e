"""Builds the records that the loops of `native` work on, and calls those loops."""

import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.rounding import round_up
from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.language import array
from mlirpipe.runtime.cpu.native.layout import CPU, CUDA
from mlirpipe.runtime.gpu import native
from mlirpipe.runtime.gpu.driver import ZERO, Call, DeviceError, Mapped, Pointer, Values
from mlirpipe.runtime.torch.adapter import TORCH

DRIVER_FUNCTIONS = {
    "set_parameters": "cuGraphExecKernelNodeSetParams",
    "set_enabled": "cuGraphNodeSetEnabled",
    "encode_map": "cuTensorMapEncodeTiled",
}
"""Those that native code calls, by their fields in `native.Nodes`."""
_MAP_BYTES = 128
"""A `CUtensorMap`'s size. The driver wants it aligned to 64 bytes, and CUDA 13's type to 128."""


class _Loops:
    def __init__(self) -> None:
        names = "take_addresses", "overlapping_output", "refresh"
        with forks.native_state:
            self._code = linker().compile([native], names, level=1)
        word, item = ctypes.c_int64, ctypes.py_object
        taking = ctypes.PYFUNCTYPE(word, word, word, item, item)
        self.take_addresses = taking(self._code["mlirpipe_take_addresses"])
        on_values = ctypes.CFUNCTYPE(word, word, word)
        self.overlapping_output = on_values(self._code["mlirpipe_overlapping_output"])
        self.refresh = on_values(self._code["mlirpipe_refresh"])


_loops = functools.cache(_Loops)


class _Records:
    """They lie one after another, since a call reads them in that order from a cold cache."""

    def __init__(self) -> None:
        self._loops, self._blocks, self._used = _loops(), [array([])], 0

    def _place(self, words: Sequence[int]) -> int:
        if self._used + len(words) >= len(self._blocks[-1]):
            self._blocks.append(
                (ctypes.c_int64 * (2 * len(self._blocks[-1]) + 2 * len(words) + 1))()
            )
            self._used = 0
        start, self._used = self._used, self._used + len(words)
        self._blocks[-1][start : self._used] = words
        return ctypes.addressof(self._blocks[-1]) + 8 * start

    def _place_halves(self, numbers: Sequence[int]) -> int:
        """As an array of 32-bit numbers."""
        pairs = itertools.zip_longest(numbers[::2], numbers[1::2], fillvalue=0)
        return self._place([low | high << 32 for low, high in pairs])


class Operands(_Records):
    """Reads the addresses of a call's tensors, and checks them."""

    def __init__(
        self, device: torch.device, places: Mapping[tuple[str, int], tuple[int, int]]
    ) -> None:
        """`places` has the positions of each tensor's address, and of the bytes that it needs."""
        super().__init__()
        operands = [
            native.Operand.words(
                is_output=space == "output", ordinal=n, address_at=address, needed_at=needed
            )
            for (space, n), (address, needed) in places.items()
        ]
        head = native.Operands.words(
            torch_adapter=TORCH.address,
            device_type=CUDA if device.type == "cuda" else CPU,
            device_number=device.index or 0,
            tensor_count=len(operands),
        )
        self._address = self._place([*head, *map(self._place, operands)])

    def take(self, values: Values, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        """False if any tensor needs a closer look."""
        return self._loops.take_addresses(self._address, ctypes.addressof(values), inputs, outputs)

    def check_apart(self, values: Values) -> None:
        if (found := self._loops.overlapping_output(self._address, ctypes.addressof(values))) >= 0:
            raise InputError(f"output {found} shares memory with another argument")


class Parameters(_Records):
    """The parameters of some calls, as CUDA takes them."""

    def __init__(self, api: Any, functions: Mapping[str, int], calls: Sequence[Call]) -> None:
        """`functions` has the address of each of the `DRIVER_FUNCTIONS`."""
        super().__init__()
        self._api, self._functions, self._calls = api, functions, calls
        self.of_nodes: list[Any] = []
        """A `CUDA_KERNEL_NODE_PARAMS` for each call."""
        self._nodes = [self._place(self._node(call)) for call in calls]
        head = native.Nodes.words(node_count=len(calls), **functions)
        self._address = self._place([*head, *self._nodes])

    def attach(self, executable: Any, handles: Sequence[Any]) -> None:
        """From now on `refresh` also updates this graph, which has the parameters as they are."""
        _field(self._address, native.Nodes, "executable").value = int(executable)
        for node, handle in zip(self._nodes, handles, strict=True):
            _field(node, native.Node, "node_handle").value = int(handle)

    def refresh(self, values: Values) -> None:
        if status := self._loops.refresh(self._address, ctypes.addressof(values)):
            failed = _field(self._address, native.Nodes, "failed_function").value
            name = next(DRIVER_FUNCTIONS[k] for k, at in self._functions.items() if at == failed)
            step = self._calls[_field(self._address, native.Nodes, "failed_node").value].step
            raise DeviceError(f"{step}: {name} failed with {self._api.CUresult(status).name}")

    def _node(self, call: Call) -> list[int]:
        plain = [each for each in call.arguments if not isinstance(each, Mapped)]
        terms = [
            (each.base, each.offset) if isinstance(each, Pointer) else (each, ZERO)
            for each in (*call.grid, *plain)
        ]
        held = self._place([0] * len(terms))
        next_word, pointers, maps = held + 8 * len(call.grid), [], []
        for each in call.arguments:
            if isinstance(each, Mapped):
                memory = self._place([0] * (2 * _MAP_BYTES // 8))
                pointers.append(round_up(memory, _MAP_BYTES))
                maps.append(self._map(each, pointers[-1]))
            else:
                pointers.append(next_word)
                next_word += 8
        parameters = self._api.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = call.function.handle, self._place(pointers)
        parameters.gridDimX = parameters.gridDimY = parameters.gridDimZ = 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = call.launch.block
        parameters.sharedMemBytes = call.launch.dynamic_shared_bytes
        self.of_nodes.append(parameters)
        head = native.Node.words(
            node_parameters=parameters.getPtr(),
            is_enabled=True,
            plain_part=self._part(terms, held),
            map_count=len(maps),
        )
        return head + maps

    def _map(self, mapped: Mapped, address: int) -> int:
        described = mapped.map
        dims = (*described.shape, *described.strides)
        terms = [(mapped.pointer.base, described.offset), *((each, ZERO) for each in dims)]
        swizzle = f"{described.swizzle_bytes}B" if described.swizzle_bytes else "NONE"
        # A copy only moves bits, so an integer type of the same width serves for any.
        bits = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * described.element_bytes}"
        return self._part(
            terms,
            self._place([0] * len(terms)),
            tensor_map=address,
            map_type=getattr(self._api.CUtensorMapDataType, bits).value,
            box=self._place_halves(described.box),
            element_strides=self._place_halves([1] * len(described.box)),
            swizzle=getattr(self._api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
        )

    def _part(self, terms: Sequence[tuple[int, int]], held: int, **others: int) -> int:
        flat = self._place([position for pair in terms for position in pair])
        fields = {"is_stale": True, "word_count": len(terms), "held": held, "terms": flat}
        return self._place(native.Part.words(**fields, **others))


def _field(record: int, struct: type, name: str) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(record + 8 * list(struct.__annotations__).index(name))
