"""Compile for an A100's tensor cores, and check the kernels in the emulator. Needs `[cuda]`."""

import torch
from models import mlp

import mlirpipe

model, (features,) = mlp()
expected = model(features)

features = features.half()
compiled = mlirpipe.compile(model.half(), (features,), target="sm_80", emulate=True)
torch.testing.assert_close(compiled(features).float(), expected, rtol=1e-2, atol=1e-2)
print(compiled.profile(features))

ptx = compiled.kernels[0].ir("ptx")
print("\nA line of its PTX:", next(line for line in ptx.splitlines() if "mma.sync" in line))
