"""What the hardware check runs: each kernel family, large matmuls, whole models, and races."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpu_case_models as models
import torch
from gpu_case_models import VOCABULARY, Shapes
from torch import nn
from torch.nn import functional as F

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


class Race(NamedTuple):
    peer: str
    """`eager`, whose matmul is cuBLAS's, or `inductor`. Like ours, it runs from a CUDA graph."""
    bar: float
    """The share of its speed to reach."""


@dataclass(frozen=True)
class Case:
    """Its model is made from a seed with torch alone, so both machines build the same."""

    make: Callable[[], Callable]
    shapes: Shapes
    dtype: torch.dtype
    takes_tokens: bool = False
    weights: Sequence[tuple[int, ...]] = ()
    """The shapes of further inputs, which are scaled as weights are."""
    tiles: tuple[int, ...] = ()
    """A matmul's rows, columns, depth, threads and stages, in place of the default schedule's."""
    upstream: bool = False
    """Whether it has the schedule of `examples/upstream_gpu_matmul.py`."""
    cublas: str = "never"
    tf32: bool = False
    trains: bool = False
    two_streams: bool = False
    """Whether it is also called on two streams at once."""
    hopper: bool = False
    """Whether it is also compiled for `sm_90a`."""
    inductor: bool = False
    """Whether Inductor is timed too, which takes most of a case's time."""
    race: Race | None = None
    other_shapes: Sequence[Shapes] = ()
    """If given, it is compiled from the first with run-time sizes, and one graph replays all."""

    def model(self, device: str) -> Callable:
        model, generator = self.make(), torch.Generator().manual_seed(0)
        if isinstance(model, nn.Module):
            for weight in model.eval().requires_grad_(False).parameters():
                weight.data = torch.randn(weight.shape, generator=generator) * _scale(weight.shape)
            model.to(device, self.dtype)
        return model

    def inputs(self, shapes: Shapes, device: str, draw: Any = torch.randn) -> tuple[Any, ...]:
        options = {"dtype": self.dtype, "device": device}
        given = [
            torch.randint(VOCABULARY, x, device=device) if self.takes_tokens else draw(x, **options)
            for x in shapes
        ]
        return *given, *(draw(shape, **options).mul_(_scale(shape)) for shape in self.weights)


def _scale(shape: Sequence[int]) -> float:
    return torch.Size(shape[1:]).numel() ** -0.5


@dataclass(frozen=True)
class RecordedCase:
    """Its model needs a library that the GPU's host may lack, so the bundle has eager's result."""

    make: Callable[[], Any]
    make_input: Callable[[], torch.Tensor]
    limit: float
    new_tokens: int = 0
    """If there are any, the model is a generator, and its result is the logits of all steps."""
    hopper: bool = False

    def result(self, model: Any, given: torch.Tensor) -> torch.Tensor:
        if not self.new_tokens:
            return model(given)
        wanted = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
        return torch.stack(model.generate(given, max_new_tokens=self.new_tokens, **wanted).logits)


_SCHEDULES = [
    (128, 128, 32, 128, 4),
    (128, 128, 64, 256, 3),
    (128, 256, 32, 256, 3),
    (64, 64, 64, 128, 4),
]


def _causal(*heads: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(*heads, is_causal=True)


def _int8_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Scaling by a power of two is exact, so every dtype gives the same codes."""
    left, right = ((each * 32).round().clamp(-128, 127).to(torch.int8) for each in (x, y))
    return torch._int_mm(left, right.T).to(x.dtype) / 1024


def _update_cache(cache: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """A second call changes nothing more."""
    cache.index_copy_(1, torch.arange(new.shape[1], device=new.device) * 3 + 1, new)
    return cache.sum(1)


def _function(body: Callable, shapes: Shapes, dtype: torch.dtype = F16, **options: Any) -> Case:
    return Case(lambda: body, shapes, dtype, **options)


def _kernels(n: int, tokens: int, width: int, pixels: int, heads: Shapes) -> dict[str, Case]:
    square, cublas = [(n, n)] * 2, {"hopper": True, "race": Race("eager", 0.9)}
    return {
        "elementwise": _function(lambda x, y: F.gelu(x) * y, square, inductor=True),
        "transpose": _function(lambda x: x.t().contiguous(), square[:1], F32),
        "softmax": _function(lambda x: x.softmax(-1), square[:1]),
        "layer_norm": Case(lambda: nn.LayerNorm(768), [(n, 768)], F32),
        "column_sums": _function(lambda x: x.sum(0), square[:1], F32),
        "matmul_f32": _function(torch.mm, square, F32),
        "matmul_bf16": _function(F.linear, square, BF16, **cublas),
        "matmul_bf16_wide": _function(F.linear, [(n // 2, n), (4 * n, n)], BF16, **cublas),
        "matmul_bf16_short": _function(F.linear, [(2 * n, 768), (3 * n // 4, 768)], BF16, **cublas),
        "matmul_f16": _function(torch.mm, square, hopper=True),
        "matmul_turned": _function(lambda x, y: F.gelu(x.T @ y / 64), square, hopper=True),
        "matmul_int8": Case(lambda: models.Int8Linear(4 * width), [(tokens, 4 * width)], F16),
        "matmul_int8_activations": _function(_int8_product, square, F32),
        "matmul_tf32": _function(torch.mm, square, F32, tf32=True),
        "matmul_cublas": _function(torch.mm, square, cublas="always"),
        "matmul_ragged": _function(torch.mm, [(n - 3, n // 4 + 1), (n // 4 + 1, n // 2 - 1)]),
        "matmul_skinny": _function(F.linear, [(8, 4096), (n // 8, 4096)]),
        "convolution": Case(lambda: nn.Conv2d(width, width, 3), [(2, width, pixels // 4, 56)], F16),
        "attention_f16": _function(F.scaled_dot_product_attention, heads, hopper=True),
        "attention_causal": _function(_causal, heads, BF16, hopper=True),
        "attention_head_128": _function(_causal, [(*heads[0][:3], 128)] * 3, BF16, hopper=True),
        "attention_decoding": _function(
            F.scaled_dot_product_attention, [(1, 2, 1, 64), *[(1, 2, 4 * tokens, 64)] * 2]
        ),
        "attention_f32": _function(F.scaled_dot_product_attention, heads, F32),
        "update_in_place": _function(_update_cache, [(4, tokens, width), (4, 5, width)], F32),
        "two_streams": Case(lambda: models.mlp(width), [(tokens, width)], F16, two_streams=True),
        "matmul_upstream": _function(
            torch.mm, [(n // 64 * 64,) * 2] * 2, F32, tf32=True, upstream=True
        ),
    }


def _run_time_sizes(tokens: int, width: int) -> dict[str, Case]:
    """Sizes shrink and grow, so that grids, tensor maps and the arena all change."""

    def varying(make: Callable, shapes_for: Callable[[int], Shapes], **options: Any) -> Case:
        others = [shapes_for(length) for length in (50, 2, tokens + 7, 65)]
        return Case(make, shapes_for(tokens // 3 + 1), F16, other_shapes=others, **options)

    return {
        "norm_dynamic": varying(lambda: nn.LayerNorm(768), lambda n: [(3, n, 768)]),
        "softmax_dynamic": varying(lambda: nn.Softmax(-1), lambda n: [(n + 3, 3 * n)]),
        "transformer_dynamic": varying(
            lambda: models.transformer(width),
            lambda n: [(2 + n % 2, n)],
            takes_tokens=True,
            hopper=True,
        ),
    }


def _races(small: bool) -> dict[str, Case]:
    """BERT-base, and half of a Llama of 1B weights, as `compile` builds them on a GPU."""
    layers, width, rows, length = (1, 64, 2, 16) if small else (12, 768, 8, 128)
    usual: Any = {"takes_tokens": True, "hopper": True, "cublas": "large"}
    raced = usual | {"inductor": True, "race": Race("inductor", 1.0)}
    encoder, trained = (models.bert_weights(n, width, length) for n in (layers, min(layers, 2)))
    decoder = models.llama_weights(*((1, 128, 1, 40) if small else (8, 2048, 8, 1024)))
    return {
        "bert": _function(models.bert, [(rows, length)], BF16, weights=encoder, **raced),
        "decoding": _function(models.llama_step, [(1, 1)], BF16, weights=decoder, **raced),
        "training": _function(
            models.bert_gradients, [(rows, length)], BF16, weights=trained, trains=True, **usual
        ),
    }


def cases(small: bool) -> dict[str, Any]:
    """`small` shrinks them for the emulator. The last are the ones to lose if time runs out."""
    n, tokens, width, pixels = (136, 72, 64, 24) if small else (4096, 1024, 256, 224)
    heads = [(1 if small else 8, 2 if small else 12, tokens, 64)] * 3
    found: dict[str, Any] = _kernels(n, tokens, width, pixels, heads)
    found |= _run_time_sizes(tokens, width) | _races(small)
    # A generator's graph is built again after 256 tokens.
    found["generator"] = RecordedCase(
        models.transformers_llama, lambda: torch.randint(3, 256, (2, 7)), 1e-4, 4 if small else 300
    )
    # An activation that lies half-way between two codes may be rounded to either.
    found["torchao_int8"] = RecordedCase(
        lambda: models.torchao_int8(width), lambda: torch.randn(tokens // 4, 4 * width), 1e-3
    )
    for name, dtype in (("f32", F32), ("f16", F16)):
        image = [(1, 3, pixels, pixels)]
        extras = {"hopper": dtype == F16, "inductor": dtype == F16}
        found[f"cnn_{name}"] = Case(lambda: models.cnn(width), image, dtype, inductor=dtype == F16)
        found[f"transformer_{name}"] = Case(
            lambda: models.transformer(width), [(1, tokens)], dtype, True, **extras
        )
    for tiles in _SCHEDULES:  # These serve only to calibrate the estimate.
        name = "matmul_" + "_".join(map(str, tiles))
        found[name] = _function(torch.mm, [(n, n)] * 2, tiles=tiles)
    return found
