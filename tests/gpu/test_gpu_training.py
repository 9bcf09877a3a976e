"""Training steps on a GPU: nothing falls back, and 16-bit contractions use tensor cores."""

import copy

import pytest
import torch
from eager import assert_near
from gpu_models import run_with_reports
from random_kernels import randn
from seeded import drawing_as_a_gpu
from torch import nn

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.compiler.variants import Variant
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.gpu.executors import emulate_steps
from mlirpipe.runtime.torch.adapter import TORCH

slow = pytest.mark.slow
CONTRACTIONS = ("matmul", "convolution", "attention")


def assert_on_tensor_cores(steps):
    products = [step for step in steps if step.step.kernel.startswith(CONTRACTIONS)]
    assert products
    assert not [step.step.kernel for step in products if not step.counts.mma_instructions]
    assert not {step.step.kernel: step.spill_bytes for step in steps if step.spill_bytes}


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 1), {"stride": 2, "padding": (1, 0)}),
        pytest.param(3, {"stride": 2, "padding": 1, "groups": 2}, marks=slow),
        pytest.param(1, {"stride": 2}, marks=slow),
        pytest.param((5, 4), {"stride": (3, 2), "padding": 2}, marks=slow),
        pytest.param((3, 2), {"stride": 2, "dilation": (2, 3)}, marks=slow),
    ],
)
def test_the_input_gradient_of_a_strided_convolution(kernel, options):
    layer, x = nn.Conv2d(16, 32, kernel, bias=False, **options), randn(2, 16, 11, 10)

    def backward(gradient, weight):
        return nn.grad.conv2d_input(x.shape, weight, gradient, **options)

    args = randn(*layer(x).shape).half(), layer.weight.detach().half()
    compiled = mlirpipe.compile(backward, args, target="sm_80", emulate=True, fallback=False)
    actual, steps = run_with_reports(compiled, args)
    assert_near(actual, backward(*(each.float() for each in args)).half(), 1e-3)
    assert_on_tensor_cores(steps)


@slow
@pytest.mark.parametrize("groups", [1, 2])
def test_live_filters_are_fetched_sixteen_bytes_at_a_time(groups):
    def both_ways(x, weight):
        options = {"padding": 1, "groups": groups}
        result = nn.functional.conv2d(x, weight, **options)
        return result, nn.grad.conv2d_input(x.shape, weight, result, **options)

    x = randn(2, 16 * groups, 23, 23).half().contiguous(memory_format=torch.channels_last)
    args = x, randn(32, 16, 3, 3).half() / 12
    compiled = mlirpipe.compile(both_ways, args, target="sm_80", emulate=True, fallback=False)
    actual, steps = run_with_reports(compiled, args)
    assert_near(actual, [each.half() for each in both_ways(*(a.float() for a in args))], 1e-3)
    for step in (step for step in steps if step.counts.mma_instructions):
        assert step.counts.async_requests > step.counts.global_requests / 2


@pytest.fixture
def steps(monkeypatch):
    """What the emulator says of each kernel that `torch.compile` has run."""
    torch._dynamo.reset()
    variants._summaries.clear()
    found = []

    class Reporting:
        takes_any_order = True

        def __init__(self, plan):
            self.plan = plan

        def run(self, inputs, outputs, sizes=()):
            found.extend(emulate_steps(self.plan, inputs, outputs, sizes=sizes))

    monkeypatch.setattr(Variant, "entry", lambda self: Entry(self.program, TORCH, Reporting))
    return found


def assert_trains_as_eager(model, loss_of, arch, dynamic=None):
    """Against eager in f32, the gradients are within twice the error of eager in 16 bits."""

    def gradients(model, call):
        torch.manual_seed(1)
        loss_of(call, next(model.parameters()).dtype).backward()
        return torch.cat([weight.grad.flatten().float() for weight in model.parameters()])

    ours, narrow = (copy.deepcopy(model).half() for _ in range(2))
    wide = copy.deepcopy(narrow).float()
    options = {"target": arch, "emulate": True, "fallback": False}
    compiled = torch.compile(ours, backend="mlirpipe", dynamic=dynamic, options=options)
    actual = gradients(ours, compiled)
    with drawing_as_a_gpu():
        exact, rounded = gradients(wide, wide), gradients(narrow, narrow)
    assert (actual - exact).norm() <= 2 * (rounded - exact).norm()
    assert [each.num_delegated_subgraphs for each in mlirpipe.summaries()] == [1, 1]


@slow
@pytest.mark.parametrize(("arch", "layers"), [("sm_80", 3), ("sm_90a", 1)])
def test_bert_with_dropout(steps, arch, layers):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=208, num_hidden_layers=layers, **sizes)
    tokens = torch.randint(0, 50, (2, 72))
    mask = (torch.arange(72) < torch.tensor([[72], [45]])).long()

    def loss_of(model, _dtype):
        return model(tokens, attention_mask=mask, labels=tokens).loss

    assert_trains_as_eager(transformers.BertForMaskedLM(config).train(), loss_of, arch)
    assert_on_tensor_cores(steps)
    kernels = [step.step.kernel for step in steps if "attention" in step.step.kernel]
    assert (len(kernels), len(set(kernels))) == (4 * layers, 4)


@slow
def test_a_checkpointed_llama_at_any_size(steps):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": 0.1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    tokens = torch.randint(0, 64, (3, 21))
    mask = (torch.arange(21) >= torch.tensor([[0], [4], [9]])).long()
    labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)

    def loss_of(model, _dtype):
        return model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss

    assert_trains_as_eager(model, loss_of, "sm_80", dynamic=True)
    assert_on_tensor_cores(steps)
    assert sum(step.step.kernel.startswith("attention_gradient") for step in steps) == 3


@slow
def test_a_small_resnet(steps):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 16}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    images, labels = randn(4, 3, 32, 32), torch.randint(0, 16, (4,))

    def loss_of(model, dtype):
        return model(images.to(dtype), labels=labels).loss

    model = transformers.ResNetForImageClassification(config).train()
    assert_trains_as_eager(model, loss_of, "sm_80")
    assert_on_tensor_cores(steps)


@slow
def test_pytorchs_own_layer_under_autocast(steps):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.2, activation="gelu", batch_first=True)
    x, options = randn(2, 24, 32), {"target": "sm_80", "emulate": True, "fallback": False}
    found = []
    for model, backend in ((layer, "mlirpipe"), (copy.deepcopy(layer), None)):
        torch.manual_seed(1)
        if backend:
            with torch.autocast("cpu", torch.bfloat16):
                result = torch.compile(model, backend=backend, options=options)(x)
        else:
            with drawing_as_a_gpu():
                result = model(x)
        (result * x).sum().backward()
        found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert_near(*found, 2e-2)
    assert_on_tensor_cores(steps)
