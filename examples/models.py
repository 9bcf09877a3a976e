"""Small models with random weights. Try `mlirpipe run examples/models.py:classifier`."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    """A transformer layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        projected = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.mlp_norm(tokens))


class Classifier(nn.Module):
    """Convolutions turn an image into tokens, for two transformer layers."""

    def __init__(self, width: int = 128, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _downsampling(3, 32), _downsampling(32, 64), _downsampling(64, width)
        )
        self.blocks = nn.Sequential(Block(width, heads=4), Block(width, heads=4))
        self.head = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.stem(images).flatten(2).transpose(1, 2)
        return self.head(self.blocks(tokens).mean(dim=1))


def _downsampling(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def classifier() -> tuple[nn.Module, tuple[torch.Tensor]]:
    return Classifier().eval(), (torch.randn(1, 3, 96, 96),)


def denoiser() -> tuple[nn.Module, tuple[torch.Tensor]]:
    """Its channels are too few to fill a vector, so tuning finds a better layout for it."""
    layers: list[nn.Module] = []
    for inputs in (3, 4, 4):
        layers += [nn.Conv2d(inputs, 4, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(4, 3, 3, padding=1))
    return model.eval(), (torch.randn(1, 3, 256, 256),)


def mlp() -> tuple[nn.Module, tuple[torch.Tensor]]:
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    return model.eval(), (torch.randn(32, 64),)
