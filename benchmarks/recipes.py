"""The ways to quantise a model that the benchmarks use, by name."""

import copy
import logging
import warnings
from collections.abc import Sequence

import torch
from torch import nn

logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", category=DeprecationWarning)

from torchao import quantization as ao  # noqa: E402 - importing it logs missing GPU libraries
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e  # noqa: E402
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86  # noqa: E402

_INT8, _INT4 = ao.Int8WeightOnlyConfig(), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
TORCHAO = {
    "int8 weights": (_INT8, _INT8),
    "int8": (ao.Int8DynamicActivationInt8WeightConfig(), _INT8),
    "int4 weights": (_INT4, _INT4),
    "int8 by int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), _INT4),
}
"""For linear layers, and for embeddings."""
PT2E, DYNAMIC = "PT2E static", "quantize_dynamic"


def quantized(model: nn.Module, recipe: str, samples: Sequence[tuple] = ()) -> nn.Module:
    """A copy. PT2E is calibrated on `samples`."""
    model = copy.deepcopy(model)
    if recipe == PT2E:
        config = x86.get_default_x86_inductor_quantization_config()
        exported = torch.export.export(model, samples[0]).module()
        observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
        for args in samples:
            observed(*args)
        return convert_pt2e(observed)
    if recipe == DYNAMIC:
        legacy = torch.ao.quantization
        configs = {
            nn.Linear: legacy.default_dynamic_qconfig,
            nn.Embedding: legacy.float_qparams_weight_only_qconfig,
        }
        return legacy.quantize_dynamic(model, configs, inplace=True)
    linear, table = TORCHAO[recipe]
    ao.quantize_(model, linear)
    ao.quantize_(model, table, lambda layer, _: isinstance(layer, nn.Embedding))
    return model
