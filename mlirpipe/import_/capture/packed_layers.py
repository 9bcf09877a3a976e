"""The layers of `torch.ao.quantization.quantize_dynamic`, as ATen ops on plain tensors.

They keep their weights in TorchScript objects, which cannot be traced.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.nn import Module, functional

from mlirpipe.errors import CompileError

_SMALLEST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1
"""As PyTorch's `ChooseQuantizationParams` has them."""


class PackedLayers:
    """Unpacks each layer once, so that all of a model's traces meet the same tensors."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self._modules = modules
        self._forwards: dict[str, Callable[..., Tensor]] = {}
        for prefix, module in modules.items():
            if forward := _forward_of(module):
                self._forwards[prefix] = forward

    def install(self) -> None:
        """Put the traceable forms into the modules. Call it under `private_attributes`."""
        for prefix, module in self._modules.items():
            if prefix in self._forwards:
                vars(module)["forward"] = self._forwards[prefix]
            for name in [name for name, value in vars(module).items() if _is_packed(value)]:
                if prefix.removesuffix("_packed_params.") not in self._forwards:
                    raise CompileError(
                        f"{prefix}{name} holds packed weights. Of torch.ao's quantised layers, only"
                        " dynamic Linear and Embedding compile; PT2E and torchao have the others"
                    )
                del vars(module)[name]


def _is_packed(value: object) -> bool:
    name = value._type().qualified_name() if isinstance(value, torch.ScriptObject) else ""
    return name.startswith(("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn."))


def _forward_of(module: Module) -> Callable[..., Tensor] | None:
    if type(module) is quantized.Embedding and module.dtype == torch.quint8:
        return partial(_embedding, *_unpacked(module.weight(), torch.float32))
    if type(module) not in (quantized.dynamic.Linear, LinearReLU):
        return None
    weight, bias = module._weight_bias()
    bias, has_relu = None if bias is None else bias.detach(), type(module) is LinearReLU
    if weight.is_quantized:
        steps = 127 if has_relu or (module.version or 0) >= 4 else 255
        linear = partial(_integer_linear, *_unpacked(weight, torch.int8), bias, steps)
    else:
        linear = partial(_half_linear, weight.detach().half(), bias)
    return (lambda x: linear(x).relu()) if has_relu else linear


def _unpacked(weight: Tensor, zero_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The integers, and a column each of scales and zero points."""
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zeros = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
    else:
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return weight.int_repr(), scales.float()[:, None], zeros.to(zero_dtype)[:, None]


def _embedding(codes: Tensor, scales: Tensor, zeros: Tensor, indices: Tensor) -> Tensor:
    return functional.embedding(indices, (codes.float() - zeros) * scales)


def _half_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return functional.linear(x, weight.float(), bias)


def _integer_linear(
    codes: Tensor, scales: Tensor, zeros: Tensor, bias: Tensor | None, steps: int, x: Tensor
) -> Tensor:
    """One scale for the whole input, which is mapped to 0 to `steps`."""
    # Rows first, which threads can share.
    low, high = x.amin(-1).amin().clamp(max=0).double(), x.amax(-1).amax().clamp(min=0).double()
    fitting = (high - low) / steps
    fitting = torch.where(fitting.float().reciprocal().isinf(), _SCALE_OF_ZEROS, fitting)
    zero = (-low / fitting).round().clamp(0, steps).to(torch.uint8).float()
    scale = fitting.float().clamp(min=_SMALLEST_SCALE)
    # FBGEMM adds the zero point before it rounds.
    rounded = (x * scale.reciprocal() + zero).round().clamp(0, 255).to(torch.uint8)
    weight = (codes.float() - zeros.float()) * scales
    return functional.linear((rounded.float() - zero) * scale, weight, bias)
