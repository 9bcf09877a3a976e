"""For a GPU, has AOTAutograd trace dropout and attention as the ops of `runtime/torch/training`.

CUDA's own fused ops pass their backward ops a generator's state that only those can read, and the
CPU's, which the emulator would meet, store all the scores if there is dropout.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.import_.capture.patches.kernels import DECOMPOSING_KEYS, Kernels, lending
from mlirpipe.runtime.torch import training

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


def tracing_for_a_gpu(
    device_type: str, is_kept_eager: Callable[[dict[str, Any]], bool]
) -> AbstractContextManager[None]:
    """Only for tensors on that kind of device. `is_kept_eager` is given the `meta` of each call."""

    def kernel(
        ours: Callable[..., Any], usual: Callable[..., Tensor], *args: Any, **kw: Any
    ) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        is_ours = _are_plain(tensors) and all(x.device.type == device_type for x in tensors)
        is_ours = is_ours and not is_kept_eager(fx.traceback.get_current_meta())
        result = ours(*args, **kw) if is_ours else None
        return usual(*args, **kw) if result is None else result

    lent: Kernels = {
        (op, key): partial(kernel, ours, op.py_kernels.get(key) or partial(op._op_dk, _COMPOSITE))
        for op, ours in _OURS.items()
        for key in DECOMPOSING_KEYS
    }
    return lending(lent)


def _are_plain(tensors: list[Tensor]) -> bool:
    """Tensor subclasses, `torch.func` and forward mode have no rules for our ops."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not is_transformed and all(type(tensor) is FunctionalTensor for tensor in tensors)


def _new_seed(like: Tensor) -> Tensor:
    return torch.randint(*training.SEED_RANGE, (), device=like.device)


def _dropout(
    tensor: Tensor, rate: float, is_training: bool, *, by_channel: bool, in_place: bool
) -> Tensor | None:
    if not (is_training and 0 < rate < 1 and tensor.is_floating_point()):
        return None
    shape = [*tensor.shape[:2], *[1] * (tensor.dim() - 2)] if by_channel else tensor.shape
    result = tensor * training.DROPOUT_MASK(_new_seed(tensor), shape, rate) * (1 / (1 - rate))
    return tensor.copy_(result) if in_place else result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    rate: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    operands = query, key, value, mask
    is_learning = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in operands
    )
    if rate == 1 or not (rate or is_learning):
        return None
    if not training.suits_attention(query, key, value, enable_gqa):
        return None
    # The model may go on to view the result, so it must lie in memory as eager's does.
    with _disable_current_modes():
        fakes: list[Any] = list(map(from_fun, operands))
        with fakes[0].fake_mode:
            options = {"scale": scale, "enable_gqa": enable_gqa}
            order = _ATTENTION._op_dk(_COMPOSITE, *fakes, rate, is_causal, **options).dim_order()
    seed = _new_seed(query) if rate else None
    return training.ATTENTION(*operands, seed, rate, is_causal, scale, order)[0]


_OURS: dict[OpOverload, Callable[..., Tensor | None]] = {
    _ATTENTION: _attention,
    aten.dropout.default: partial(_dropout, by_channel=False, in_place=False),
    aten.dropout_.default: partial(_dropout, by_channel=False, in_place=True),
    aten.feature_dropout.default: partial(_dropout, by_channel=True, in_place=False),
    aten.feature_dropout_.default: partial(_dropout, by_channel=True, in_place=True),
}
"""Each returns None for a call that is better left as it is."""
