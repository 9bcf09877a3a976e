"""Gives the second of three equal layers the plug-in's schedule, and tunes it."""

import tempfile

import torch

import mlirpipe

if __name__ == "__main__":
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).eval()
    x = torch.randn(30, 64)
    # The name is found through the package's entry point.
    pipeline = mlirpipe.Pipeline.default("cpu").insert_before(
        "mlirpipe-cpu-schedule", "tiny-tiles{only-in=1}"
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {"pipeline": pipeline, "database": f"{folder}/tuning.db"}
        print(mlirpipe.tune(model, (x,), scopes=["1"], budget=20, **options))
        compiled = mlirpipe.compile(model, (x,), **options)
    torch.testing.assert_close(compiled(x), model(x))
    for kernel in compiled.kernels:
        print(kernel.name, kernel.scopes, kernel.changed_by)
