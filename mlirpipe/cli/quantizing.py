"""`--quantize`, which has torchao quantise a model's linear layers and embeddings."""

import logging
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from mlirpipe.errors import InputError

_GROUP = 32
"""How many int4 weights share a scale."""


def quantize(model: Any, recipe: str) -> None:
    """Quantise in place. Under `int4-weights`, rows that are not whole groups get int8."""
    if not isinstance(model, nn.Module):
        raise InputError(f"--quantize needs an nn.Module, not a {type(model).__name__}")
    if not any(map(_can_be_quantized, model.modules())):
        raise InputError("--quantize changes nn.Linear and nn.Embedding, and the model has neither")
    ao = _torchao()
    int8, int4 = ao.Int8WeightOnlyConfig(), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(_GROUP))
    for layer in filter(_can_be_quantized, list(model.modules())):
        config = int4 if recipe == "int4-weights" and layer.weight.shape[1] % _GROUP == 0 else int8
        if recipe == "int8" and isinstance(layer, nn.Linear):
            config = ao.Int8DynamicActivationInt8WeightConfig()
        ao.quantize_(layer, config, lambda candidate, _, layer=layer: candidate is layer)


def _can_be_quantized(layer: nn.Module) -> bool:
    """Whether only the layer reads its weight. `nn.MultiheadAttention` reads that of its own."""
    is_linear = isinstance(layer, nn.Linear) and type(layer) is not NonDynamicallyQuantizableLinear
    return is_linear or type(layer) is nn.Embedding


def _torchao() -> Any:
    logging.disable(logging.WARNING)  # It lists the GPU libraries that it could not load.
    try:
        from torchao import quantization
    except ImportError:
        raise InputError("--quantize needs torchao: install mlirpipe's extra `quantize`") from None
    finally:
        logging.disable(logging.NOTSET)
    return quantization
