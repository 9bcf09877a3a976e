"""Compile once, and run from one file where neither MLIR nor the model's code is installed."""

import torch
from models import mlp

import mlirpipe

model, args = mlp()
mlirpipe.compile(model, args, dynamic_shapes=True).save("mlp.mlp")

loaded = mlirpipe.load("mlp.mlp")
for rows in (1, 32, 101):
    x = torch.randn(rows, 64)
    torch.testing.assert_close(loaded(x), model(x))
print(loaded)
