import pytest
import torch
from torch.nn import functional as F

import mlirpipe
from mlirpipe.index_ir import functions, structure
from mlirpipe.index_ir.attention import attention_of
from mlirpipe.index_ir.index import extent


def matches(model):
    """What the matcher says of each kernel of `model`, by the kernel's name."""
    found = {}

    def record(module):
        for kernel in functions.kernels(module):
            tensors = structure.stages(functions.read_function(kernel))
            found[kernel.attributes["sym_name"].value] = attention_of(tensors)

    pipeline = mlirpipe.Pipeline.default("sm_80").insert_before("mlirpipe-gpu-schedule", record)
    args = torch.randn(1, 2, 10, 8), torch.randn(1, 2, 12, 8), torch.randn(1, 2, 12, 6)
    mlirpipe.compile(model, args, target="sm_80", emulate=True, fallback=False, pipeline=pipeline)
    return found


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_has_its_rows_keys_and_mask(is_causal):
    (attention,) = matches(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    ).values()
    assert (attention.scores.size, attention.output.size) == (2 * 10 * 12, 2 * 10 * 6)
    assert extent([row[attention.output] for row in attention.rows]) == 2 * 10
    assert [key[attention.scores].extent for key in attention.keys] == [12]
    assert (attention.mask is not None) == is_causal


def test_two_matmuls_with_no_softmax_are_not_attention():
    found = matches(lambda q, k, v: (q @ k.mT).relu() @ v)
    assert list(found.values()) == [None, None]
