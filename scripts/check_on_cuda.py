"""Compiles small models whose tensors are on a GPU, and holds them to eager on the CPU.

    python scripts/check_on_cuda.py [CASE ...]

It runs on a GPU, or with none under `scripts/cuda_stand_ins`. CUDA tensors trace to other ops than
the CPU's, which the tests therefore never see. The exit status is 1 if a result differs from
eager's or an op falls back.
"""

import copy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import mlirpipe
from mlirpipe.report.agreement import default_tolerance, relative_error

Comparisons = Iterator[tuple[str, Any, Any, torch.dtype]]
"""What was run, its results, eager's, and the dtype that it computes in."""
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
VOCABULARY = 96
TEXT = {
    **{"vocab_size": VOCABULARY, "max_position_embeddings": 64, "num_hidden_layers": 1},
    **{"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2},
}
_TRANSFERS = ("aten.to.dtype_layout", "aten._to_copy.default")
CASES: dict[str, Callable[[], Comparisons]] = {}


def case(function: Callable[[], Comparisons]) -> Callable[[], Comparisons]:
    CASES[function.__name__] = function
    return function


def on_gpu(item: Any, dtype: torch.dtype = F32) -> Any:
    """A copy of a module, or of all the tensors in some containers."""
    if isinstance(item, nn.Module):
        return copy.deepcopy(item).to("cuda", dtype)
    return tree_map_only(
        torch.Tensor, lambda x: x.to("cuda", dtype if x.is_floating_point() else None), item
    )


def by_dynamo(model: Any, **options: Any) -> Any:
    return torch.compile(model, backend="mlirpipe", fullgraph=True, options=options)


def padded_text(rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.arange(length) < length - 3 * torch.arange(rows)[:, None]
    return torch.randint(1, VOCABULARY, (rows, length)), mask.long()


def small_resnet() -> nn.Module:
    sizes = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))


def small_llama() -> Any:
    config = transformers.LlamaConfig(**TEXT, num_key_value_heads=1, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval()


def logits(model: Any, tokens: torch.Tensor) -> Any:
    """A small model may repeat one token whatever it reads, but its logits show any mistake."""
    wanted = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(tokens, max_new_tokens=5, eos_token_id=None, **wanted).logits


@case
@torch.no_grad()
def bert() -> Comparisons:
    model = transformers.BertModel(transformers.BertConfig(**TEXT)).eval()
    compiled = mlirpipe.compile(on_gpu(model, BF16), on_gpu(padded_text(2, 9)), dynamic_shapes=True)
    for sizes in [(2, 9), (3, 24), (2, 17)]:
        text = padded_text(*sizes)
        yield f"compile, for {sizes}", compiled(*on_gpu(text)), model(*text), BF16
    yield "torch.compile", by_dynamo(on_gpu(model))(*on_gpu(text)), model(*text), F32


@case
@torch.no_grad()
def resnet() -> Comparisons:
    model, image = small_resnet(), torch.randn(2, 3, 24, 20)
    model(image)  # For statistics other than 0 and 1.
    want = model.eval()(image)
    compiled = mlirpipe.compile(on_gpu(model, F16), (on_gpu(image, F16),))
    yield "compile", compiled(on_gpu(image, F16)), want, F16
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(path := f"{folder}/resnet.mlp")
        yield "load", mlirpipe.load(path)(on_gpu(image, F16)).logits, want.logits, F16
    yield "torch.compile", by_dynamo(on_gpu(model), freeze=True)(on_gpu(image)), want, F32


@case
def generator() -> Comparisons:
    model, tokens = small_llama(), padded_text(2, 7)[0]
    compiled = mlirpipe.compile_generator(model, target="cuda")
    yield "compile_generator", logits(compiled, on_gpu(tokens)), logits(model, tokens), F32


@case
def generate() -> Comparisons:
    model, tokens = small_llama(), padded_text(1, 7)[0]
    (compiled := on_gpu(model)).compile(backend="mlirpipe")
    yield "torch.compile", logits(compiled, on_gpu(tokens)), logits(model, tokens), F32


@case
@torch.no_grad()
def torchao_int8() -> Comparisons:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model, x = nn.Sequential(nn.Linear(64, 96), nn.ReLU()).eval(), torch.randn(40, 64)
    quantized = on_gpu(model)
    for each in (model, quantized):
        quantize_(each, Int8DynamicActivationInt8WeightConfig())
    compiled = mlirpipe.compile(quantized, (on_gpu(x),))
    assert any("mma.sync" in each.ir("ptx") for each in compiled.kernels), "no tensor cores"
    yield "compile", compiled(on_gpu(x)), model(x), F32
    yield "torch.compile", by_dynamo(quantized)(on_gpu(x)), model(x), F32


def gradients(model: Any, loss: Callable[..., torch.Tensor], *args: Any) -> list[torch.Tensor]:
    """The loss, and all gradients as one vector, since some are no more than rounding errors."""
    model.zero_grad()
    (value := loss(*args)).backward()
    return [value, torch.cat([each.grad.flatten() for each in model.parameters()])]


def bert_loss(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return model(tokens, mask, labels=tokens[:, 0] % 2).loss


def classifier(dropout: float) -> nn.Module:
    shares = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**TEXT, **shares, problem_type="single_label_classification")
    return transformers.BertForSequenceClassification(config)


@case
def training() -> Comparisons:
    model = classifier(dropout=0.0)
    trained, compiled = on_gpu(model), torch.autocast("cuda", BF16)(by_dynamo(bert_loss))
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, trained)]
    for step in range(3):
        text = padded_text(2, 16)
        got = gradients(trained, compiled, trained, *on_gpu(text))
        yield f"BERT, step {step}", got, gradients(model, bert_loss, model, *text), BF16
        for optimizer in optimizers:
            optimizer.step()


@case
def training_with_dropout() -> Comparisons:
    """Its draws are not eager's, so the gradient is held to the slope of the loss under them."""
    model, compiled = on_gpu(classifier(dropout=0.1)), by_dynamo(bert_loss)
    text, start = on_gpu(padded_text(2, 16)), nn.utils.parameters_to_vector(model.parameters())

    def at(weights: torch.Tensor) -> list[torch.Tensor]:
        nn.utils.vector_to_parameters(weights.detach(), model.parameters())
        torch.manual_seed(1)
        return gradients(model, compiled, model, *text)

    gradient = at(start)[1]
    step = 0.01 * gradient / gradient.square().sum()
    rise = at(start + step)[0] - at(start - step)[0]
    yield "BERT", rise, 2 * gradient @ step, F16


@case
def training_resnet() -> Comparisons:
    def loss(model: Any, image: torch.Tensor) -> torch.Tensor:
        return model(image).logits.square().mean()

    model, image = small_resnet(), torch.randn(4, 3, 16, 16)
    trained = on_gpu(model)
    got = gradients(trained, by_dynamo(loss), trained, on_gpu(image))
    yield "torch.compile", got, gradients(model, loss, model, image), F32
    yield "its statistics", [*trained.buffers()], [*model.buffers()], F32


@case
def other_layers() -> Comparisons:
    """Each traces to an op that only CUDA has."""

    def loss(layers: Any, image: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        lstm, gru, norm = layers
        x = norm(gru(lstm(F.grid_sample(image, grid, align_corners=True).flatten(1))[0]))
        return x.softmax(-1, torch.float32)[:, 0].sum() + x.log_softmax(-1, torch.float32).mean()

    layers = nn.ModuleList([nn.LSTMCell(4, 5), nn.GRUCell(5, 8), nn.RMSNorm(8)])
    args, trained = (torch.randn(3, 1, 5, 6), torch.randn(3, 2, 2, 2)), on_gpu(layers, F16)
    got = gradients(trained, by_dynamo(loss), trained, *on_gpu(args, F16))
    yield "torch.compile", got, gradients(layers, loss, layers, *args), F16


class _MovesItsInput(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.to(self.weight.device))


@case
@torch.no_grad()
def devices_and_graphs() -> Comparisons:
    model, x = _MovesItsInput(8, 5), torch.randn(3, 8)
    compiled = mlirpipe.compile(on_gpu(model), (x,))
    yield "inputs on the CPU", compiled(x), model(x), F32
    yield "the same by torch.compile", by_dynamo(on_gpu(model))(x), model(x), F32
    table, rows = nn.Embedding(9, 8), torch.tensor([1, 8], device="cuda")
    compiled, graph = by_dynamo(on_gpu(table), freeze=True), torch.cuda.CUDAGraph()
    compiled(rows)
    with torch.cuda.graph(graph):
        result = compiled(rows)
    rows -= 1
    graph.replay()
    yield "in a graph of torch's", result, table(rows.cpu()), F32


def passes(name: str) -> bool:
    torch.manual_seed(0)
    earlier, is_right = len(mlirpipe.summaries()), True
    for label, got, want, dtype in CASES[name]():
        pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
        error = max(relative_error(a.to(b.dtype), b) for a, b in pairs)
        is_right &= (is_close := error <= default_tolerance([dtype]))
        print(f"{'ok' if is_close else 'WRONG':5} {name}, {label}: error {error:.1e}", flush=True)
    summaries = mlirpipe.summaries()[earlier:]
    fallbacks = [op for summary in summaries for op in summary.fallbacks]
    if name == devices_and_graphs.__name__:  # Only PyTorch can copy an input to the GPU.
        fallbacks = [op for op in fallbacks if op.op not in _TRANSFERS]
    print(f"      {len(summaries)} programs, {len(fallbacks)} fallbacks", *fallbacks, sep="\n")
    return is_right and bool(summaries) and not fallbacks


def main(names: Sequence[str]) -> str | None:
    if unknown := set(names) - CASES.keys():
        return f"there is no case {', '.join(sorted(unknown))} among {', '.join(CASES)}"
    if not torch.cuda.is_available():
        return "torch finds no GPU: see scripts/cuda_stand_ins"
    failed = []
    for name in names or CASES:
        try:
            failed += [name] * (not passes(name))
        except Exception:
            traceback.print_exc(-4)
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
