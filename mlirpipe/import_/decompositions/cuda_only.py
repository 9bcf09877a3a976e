"""Ops that PyTorch picks only for CUDA tensors.

A recurrent cell's last result is for its backward op. It is laid out as by PyTorch's kernels,
since either of the two ops may be left to PyTorch.
"""

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.table import decomposes, widen
from mlirpipe.import_.linalg.primitives import aten, cast

CELL_GRADIENTS = (
    aten._thnn_fused_lstm_cell_backward_impl.default,
    aten._thnn_fused_gru_cell_backward.default,
)
"""Without biases, they leave out their last results."""


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


def _parts(gates: Tensor, count: int) -> tuple[Tensor, ...]:
    return widen(gates).unflatten(1, (count, -1)).unbind(1)


@decomposes(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sums = _parts(_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias), 4)
    gates = [sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()]
    admit, forget, candidate, emit = gates
    new_cell = forget * widen(cell) + admit * candidate
    results = emit * new_cell.tanh(), new_cell, torch.cat(gates, 1)
    return tuple(cast(result, cell.dtype) for result in results)


@decomposes(CELL_GRADIENTS[0])
def lstm_cell_backward(
    of_hidden: Tensor | None,
    of_new_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, forget, candidate, emit = _parts(gates, 4)
    squashed = widen(new_cell).tanh()
    outer, inner = (
        torch.zeros_like(squashed) if each is None else widen(each)
        for each in (of_hidden, of_new_cell)
    )
    total = outer * emit * (1 - squashed * squashed) + inner
    parts = [
        total * candidate * (1 - admit) * admit,
        total * widen(cell) * (1 - forget) * forget,
        total * admit * (1 - candidate * candidate),
        outer * squashed * (1 - emit) * emit,
    ]
    of_gates = cast(torch.cat(parts, 1), cell.dtype)
    return of_gates, cast(total * forget, cell.dtype), of_gates.sum(0) if has_bias else None


@decomposes(aten._thnn_fused_gru_cell.default)
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = _parts(_biased(input_gates, input_bias), 3)
    recurrent = _parts(_biased(hidden_gates, hidden_bias), 3)
    reset, update = ((given[n] + recurrent[n]).sigmoid() for n in range(2))
    candidate, old = (given[2] + reset * recurrent[2]).tanh(), widen(hidden)
    saved = torch.cat([reset, update, candidate, old, recurrent[2]], 1)
    return cast(candidate + update * (old - candidate), hidden.dtype), cast(saved, hidden.dtype)


@decomposes(CELL_GRADIENTS[1])
def gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, old, recurrent = _parts(saved, 5)
    of_update = widen(gradient) * (old - candidate) * (1 - update) * update
    of_candidate = widen(gradient) * (1 - update) * (1 - candidate * candidate)
    of_reset = of_candidate * recurrent * (1 - reset) * reset
    of_gates = [
        cast(torch.cat([of_reset, of_update, last], 1), saved.dtype)
        for last in (of_candidate, of_candidate * reset)
    ]
    of_biases = (each.sum(0) if has_bias else None for each in of_gates)
    return *of_gates, cast(widen(gradient) * update, saved.dtype), *of_biases


@decomposes(aten.cudnn_grid_sampler.default)
def cudnn_grid_sampler(image: Tensor, grid: Tensor) -> Tensor:
    """Bilinear, with zeros outside the image, and with corners aligned."""
    return aten.grid_sampler_2d(image, grid, 0, 0, True)
