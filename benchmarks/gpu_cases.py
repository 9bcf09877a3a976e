"""What the hardware check runs: each kernel family, large matmuls, and small whole models.

Everything is made from a seed with torch alone, so both machines build the same case.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
VOCABULARY = 1000


@dataclass(frozen=True)
class Case:
    make: Callable[[], Callable]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    takes_tokens: bool = False
    tiles: tuple[int, ...] = ()
    """A matmul's rows, columns, depth, threads and stages, in place of the default schedule's."""
    cublas: bool = False
    tf32: bool = False
    two_streams: bool = False
    """Whether it is also called on two streams at once."""
    hopper: bool = False
    """Whether it is also compiled for `sm_90a`."""
    inductor: bool = False
    """Whether Inductor is timed too, which takes most of a case's time."""
    compiled_for: list[tuple[int, ...]] | None = None
    """If given, it is compiled from these shapes with run-time sizes."""

    def build(self, device: str, dtype: torch.dtype) -> tuple[Callable, tuple[torch.Tensor, ...]]:
        """The model and its inputs. Their values are those of `self.dtype`, held in `dtype`."""
        generator = torch.Generator().manual_seed(0)

        def drawn(shape: tuple[int, ...], scale: float = 1.0) -> torch.Tensor:
            values = torch.randn(shape, generator=generator) * scale
            return values.to(self.dtype).to(device, dtype)

        model = self.make()
        if isinstance(model, nn.Module):
            for weight in model.eval().requires_grad_(False).parameters():
                weight.data = drawn(weight.shape, weight[0].numel() ** -0.5)
            model.to(device, dtype)
        if self.takes_tokens:
            tokens = torch.randint(VOCABULARY, self.shapes[0], generator=generator)
            return model, (tokens.to(device),)
        return model, tuple(map(drawn, self.shapes))


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class _SelfAttention(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = super().forward(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


class _Int8Linear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        codes = torch.randint(-128, 128, (width, width), generator=generator, dtype=torch.int8)
        self.register_buffer("codes", codes)
        self.scales = nn.Parameter(torch.empty(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * (self.scales / 256)


def _transformer(width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Embedding(VOCABULARY, width)]
    for _ in range(2):
        attention = _SelfAttention(width, 3 * width), nn.Linear(width, width)
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        layers += [_Residual(nn.LayerNorm(width), *part) for part in (attention, mlp)]
    return nn.Sequential(*layers)


def _cnn(width: int) -> nn.Module:
    stem = nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    dense = nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
    separable = nn.Conv2d(width, width, 3, padding=1, groups=width), nn.Conv2d(width, width, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*stem, _Residual(*dense), _Residual(*separable), *head)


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


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def cases(small: bool) -> dict[str, Case]:
    """`small` shrinks them for the emulator."""
    n, tokens, width, pixels = (136, 72, 64, 24) if small else (4096, 1024, 256, 224)
    square, heads = [(n, n)] * 2, [(1 if small else 8, 2 if small else 12, tokens, 64)] * 3

    def function(body: Callable, shapes: list, dtype: torch.dtype = F16, **options) -> Case:
        return Case(lambda: body, shapes, dtype, **options)

    found = {
        "elementwise": function(lambda x, y: F.gelu(x) * y, square, inductor=True),
        "transpose": function(lambda x: x.t().contiguous(), square[:1], F32),
        "softmax": function(lambda x: x.softmax(-1), square[:1]),
        "layer_norm": Case(lambda: nn.LayerNorm(768), [(n, 768)], F32),
        "column_sums": function(lambda x: x.sum(0), square[:1], F32),
        "matmul_f32": function(torch.mm, square, F32),
        "matmul_bf16": function(F.linear, square, BF16, hopper=True),
        "matmul_f16": function(torch.mm, square, hopper=True),
        "matmul_turned": function(lambda x, y: F.gelu(x.T @ y / 64), square, hopper=True),
        "matmul_int8": Case(lambda: _Int8Linear(4 * width), [(tokens, 4 * width)], F16),
        "matmul_int8_activations": function(_int8_product, square, F32),
        "matmul_tf32": function(torch.mm, square, F32, tf32=True),
        "matmul_cublas": function(torch.mm, square, cublas=True),
        "matmul_ragged": function(torch.mm, [(n - 3, n // 4 + 1), (n // 4 + 1, n // 2 - 1)]),
        "matmul_skinny": function(F.linear, [(8, 4096), (n // 8, 4096)]),
        "convolution": Case(lambda: nn.Conv2d(width, width, 3), [(2, width, pixels // 4, 56)], F16),
        "attention_f16": function(F.scaled_dot_product_attention, heads, hopper=True),
        "attention_causal": function(_causal, heads, BF16, hopper=True),
        "attention_head_128": function(_causal, [(*heads[0][:3], 128)] * 3, BF16, hopper=True),
        "attention_decoding": function(
            F.scaled_dot_product_attention, [(1, 2, 1, 64), *[(1, 2, 4 * tokens, 64)] * 2]
        ),
        "attention_f32": function(F.scaled_dot_product_attention, heads, F32),
        "update_in_place": function(_update_cache, [(4, tokens, width), (4, 5, width)], F32),
        "two_streams": Case(lambda: _mlp(width), [(tokens, width)], F16, two_streams=True),
    }
    for name, dtype in (("f32", F32), ("f16", F16)):
        image = [(1, 3, pixels, pixels)]
        extras = {"hopper": dtype == F16, "inductor": dtype == F16}
        found[f"cnn_{name}"] = Case(lambda: _cnn(width), image, dtype, inductor=dtype == F16)
        found[f"transformer_{name}"] = Case(
            lambda: _transformer(width), [(1, tokens)], dtype, True, **extras
        )
    sizes = {"hopper": True, "compiled_for": [(2, 50)]}
    found["transformer_dynamic"] = Case(
        lambda: _transformer(width), [(3, tokens // 3 + 1)], F16, True, **sizes
    )
    # These serve only to calibrate the estimate, so they are the ones to lose if time runs out.
    for tiles in _SCHEDULES:
        found["matmul_" + "_".join(map(str, tiles))] = function(torch.mm, square, tiles=tiles)
    return found
