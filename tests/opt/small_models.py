"""Models for `mlirpipe import small_models.py:cnn`."""

import torch
from torch import nn


def cnn():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 10)).eval(), (
        torch.randn(1, 3, 18, 18),
    )


def transformer_block():
    block = nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True)
    return block.eval(), (torch.randn(1, 19, 32),)
