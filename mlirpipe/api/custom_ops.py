"""`mlirpipe.custom_op`: a torch op whose body is MLIR."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.library import CustomOpDef
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.api.linalg import CompiledLinalg
from mlirpipe.compiler.linalg import Linalg, LinalgSource
from mlirpipe.compiler.variants import Options
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.decompositions.custom_ops import register_body
from mlirpipe.import_.linalg.bodies import Body, Port
from mlirpipe.mlir.context import new_context
from mlirpipe.mlir.parsing import parse_module

_EMULATED = Options("sm_80", emulate=True)
"""How a body in the gpu dialect runs on tensors that are on the CPU."""


def custom_op(name: str, source: Linalg) -> CustomOpDef:
    """Define the torch op `name`, such as "mylib::rope", from a function in MLIR.

    `source` is text, a path or an `ir.Module`. The op takes a tensor for each tensor or memref
    argument and a number for each scalar, and returns a tensor or a tuple of them.

    In a compiled model, linalg is inlined and fused like any other op. A function in the vector or
    gpu dialect is one kernel, as it is written. In eager, either is compiled on its first call.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*::[^\W\d]\w*", name, re.ASCII):
        raise InputError(f"an op's name must be like 'mylib::rope', not {name!r}")
    given = _read(name, source)
    body = Body.of(name, parse_module(given.content, given.name, new_context()))
    op = torch.library.custom_op(name, _Eager(body).run, mutates_args=(), schema=_schema(body))
    op.register_fake(lambda *args: _one_or_all(_empty_results(body, args)))
    if register_body(op._opoverload, body) not in (None, body):
        torch.compiler.reset()  # Dynamo knows an op by its name, and would keep the old graphs.
    return op


def _read(name: str, source: Linalg) -> LinalgSource:
    if isinstance(source, str) and (re.search(r"\n|func\.func", source) or not source.strip()):
        return LinalgSource(f"<{name}>", source.removeprefix("\ufeff"))
    return LinalgSource.of(source)


def _schema(body: Body) -> str:
    def kind(port: Port) -> str:
        if not port.is_number:
            return "Tensor"
        if port.dtype == torch.bool:
            return "bool"
        return "float" if port.dtype.is_floating_point else "SymInt"

    arguments = ", ".join(f"{kind(port)} arg{n}" for n, port in enumerate(body.arguments))
    results = ", ".join(["Tensor"] * len(body.results))
    return f"({arguments}) -> {results if len(body.results) == 1 else f'({results})'}"


def _empty_results(body: Body, args: Sequence[Any]) -> list[torch.Tensor]:
    shapes, first = body.result_shapes(args, body.bind(args)), next(filter(torch.is_tensor, args))
    pairs = zip(shapes, body.results, strict=True)
    return [first.new_empty(shape, dtype=port.dtype) for shape, port in pairs]


def _one_or_all(results: list[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Eager:
    """Runs a body alone. One compile for each device serves every size."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._compiled: dict[torch.device, CompiledLinalg] = {}

    def run(self, *args: Any) -> Any:
        device = next(filter(torch.is_tensor, args)).device
        tensors = [
            _as_tensor(arg, port.dtype, device) if port.is_number else arg.detach()
            for port, arg in zip(self._body.arguments, args, strict=True)
        ]
        try:
            return (self._compiled.get(device) or self._compile(tensors))(*tensors)
        except InputError as error:
            refusal = error
        # The program has checked the sizes natively. This check is slower, and speaks of the op.
        results = _empty_results(self._body, args)
        if any(result.numel() for result in results):
            raise InputError(f"{self._body.name}: {refusal}") from None
        return _one_or_all(results)

    def _compile(self, tensors: list[torch.Tensor]) -> CompiledLinalg:
        device, source = tensors[0].device, LinalgSource(f"<{self._body.name}>", self._body.text)
        options = _EMULATED if self._body.needs_gpu and device.type == "cpu" else Options()
        with compiling(), _disable_current_modes():
            if device not in self._compiled:
                # It keeps its examples, so these have no memory to speak of.
                examples = [tensor.new_empty(()).expand(tensor.shape) for tensor in tensors]
                self._compiled[device] = CompiledLinalg(source, examples, options)
        return self._compiled[device]


def _as_tensor(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Rounded or wrapped around, as in a compiled model."""
    wide = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=wide, device="cpu").to(device, dtype)
