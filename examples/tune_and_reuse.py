"""Search for faster schedules. Any later compile with the same database uses the best."""

import torch
from models import mlp

import mlirpipe

if __name__ == "__main__":
    model, args = mlp()
    print(mlirpipe.tune(model, args, budget=60, trials=6, database="tuning.db"))

    compiled = mlirpipe.compile(model, args, database="tuning.db")
    torch.testing.assert_close(compiled(*args), model(*args))
    print(f"\nThe schedule of {compiled.kernels[0].name}:\n{compiled.kernels[0].schedule}")
