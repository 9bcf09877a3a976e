"""Compile once, and run from one file where neither MLIR nor the model's code is installed."""

import torch
from models import mlp

import mlirpipe

model, args = mlp()
compiled = mlirpipe.compile(model, args)
one_row = torch.randn(1, 64)
compiled(one_row)  # Each shape that has been compiled is saved.
compiled.save("mlp.mlp")

loaded = mlirpipe.load("mlp.mlp")
for rows in (*args, one_row):
    torch.testing.assert_close(loaded(rows), model(rows))
print(loaded)
