"""Traces a model that differentiates, with `torch.func.grad` and its kin.

Export records ops before autograd sees them, so it would miss the backward pass. Such a model is
traced again with the recorder below autograd, where every op has plain tensors.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from unittest.mock import patch

import torch
from torch._functorch import eager_transforms
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _pop_mode_temporarily

from mlirpipe.errors import Error


class Differentiates(Error):
    """The model has to be traced `below_autograd`."""


@contextmanager
def stopping_at_gradients() -> Iterator[None]:
    thread, enter = get_ident(), eager_transforms.grad_increment_nesting

    def stop() -> AbstractContextManager[int]:
        if get_ident() == thread:
            raise Differentiates
        return enter()

    with patch.object(eager_transforms, "grad_increment_nesting", stop):
        yield


@contextmanager
def below_autograd() -> Iterator[None]:
    """Enter it inside export's trace."""
    with ExitStack() as stack:
        stack.enter_context(proxy_tensor._temp_remove_pre_dispatch_torch_function_mode())
        early = stack.enter_context(_pop_mode_temporarily(torch._C.DispatchKey.PreDispatch))
        late = proxy_tensor.ProxyTorchDispatchMode(
            early.tracer,
            early.tracing_mode,
            _allow_fake_constant=early._allow_fake_constant,
            _error_on_data_dependent_ops=early._error_on_data_dependent_ops,
        )
        stack.enter_context(late)
        yield
