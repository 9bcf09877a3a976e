"""The models of the hardware check.

The large ones are functions that are given their weights, which would not fit in a bundle.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, HEAD = 1000, 64
Shapes = list[tuple[int, ...]]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _SelfAttention(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        heads = super().forward(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


class Int8Linear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        codes = torch.randint(-128, 128, (width, width), generator=generator, dtype=torch.int8)
        self.register_buffer("codes", codes)
        self.scales = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * (self.scales / 256)


def transformer(width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Embedding(VOCABULARY, width)]
    for _ in range(2):
        attention = _SelfAttention(width, 3 * width), nn.Linear(width, width)
        mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        layers += [_Residual(nn.LayerNorm(width), *part) for part in (attention, mlp)]
    return nn.Sequential(*layers)


def cnn(width: int) -> nn.Module:
    stem = nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    dense = nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
    separable = nn.Conv2d(width, width, 3, padding=1, groups=width), nn.Conv2d(width, width, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*stem, _Residual(*dense), _Residual(*separable), *head)


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def bert_weights(layers: int, width: int, length: int) -> Shapes:
    def linear(outputs: int, inputs: int) -> Shapes:
        return [(outputs, inputs), (outputs,)]

    norm = [(width,)] * 2
    feed_forward = linear(4 * width, width) + linear(width, 4 * width)
    layer = linear(width, width) * 4 + norm + feed_forward + norm
    return [(VOCABULARY, width), (length, width), *norm, *layer * layers]


def bert(tokens: Tensor, words: Tensor, positions: Tensor, *weights: Tensor) -> Tensor:
    pairs = zip(weights[::2], weights[1::2], strict=True)
    x = F.layer_norm(F.embedding(tokens, words) + positions, words.shape[1:], *next(pairs))
    for *projections, out, first_norm, up, down, second_norm in _each(8, pairs):
        mixed = F.scaled_dot_product_attention(*(_heads(F.linear(x, *p)) for p in projections))
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), *out)
        x = F.layer_norm(x, x.shape[-1:], *first_norm)
        x = F.layer_norm(x + F.linear(F.gelu(F.linear(x, *up)), *down), x.shape[-1:], *second_norm)
    return x


@torch.enable_grad()
def bert_gradients(tokens: Tensor, *weights: Tensor) -> Tensor:
    """A training step that predicts each token, with all the weights' gradients as one vector."""
    leaves = [weight.detach().requires_grad_() for weight in weights]
    logits = F.linear(bert(tokens, *leaves), leaves[0])
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, leaves)])


def llama_weights(layers: int, width: int, shared: int, capacity: int) -> Shapes:
    """With each layer's keys and values, of `shared` heads."""
    projections = [(width, width), *[(shared * HEAD, width)] * 2, (width, width)]
    feed_forward = [(4 * width, width), (4 * width, width), (width, 4 * width)]
    layer = [(width,), *projections, (width,), *feed_forward, *[(1, shared, capacity, HEAD)] * 2]
    return [(VOCABULARY, width), *layer * layers]


def llama_step(token: Tensor, words: Tensor, *weights: Tensor) -> Tensor:
    """Decodes with a static cache. The token gives its position, so that is not a constant."""
    x, slots = F.embedding(token, words), torch.arange(weights[-1].shape[2], device=token.device)
    position = token[0] % len(slots)
    angles = position * 1e4 ** -(torch.arange(HEAD, device=x.device) % (HEAD // 2) / (HEAD / 2))
    cos, sin, visible = angles.cos().to(x.dtype), angles.sin().to(x.dtype), slots <= position

    def turned(heads: Tensor) -> Tensor:
        return (
            heads * cos + torch.cat([-heads[..., HEAD // 2 :], heads[..., : HEAD // 2]], -1) * sin
        )

    for norm, *projections, out, second_norm, gate, up, down, keys, values in _each(11, weights):
        normed = F.rms_norm(x, x.shape[-1:], norm, 1e-5)
        query, key, value = (_heads(F.linear(normed, each)) for each in projections)
        cache = keys.index_copy_(2, position, turned(key)), values.index_copy_(2, position, value)
        mixed = F.scaled_dot_product_attention(
            turned(query), *cache, visible[None], enable_gqa=True
        )
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
        normed = F.rms_norm(x, x.shape[-1:], second_norm, 1e-5)
        x = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
    return F.linear(x, words)


def _each(count: int, items: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*itertools.repeat(iter(items), count), strict=True)


def transformers_llama() -> Any:
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.2, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).eval()


def torchao_int8(width: int) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = nn.Sequential(nn.Linear(4 * width, width), nn.GELU()).eval()
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model
