"""Compile a model, see what was compiled and where the time goes, and write the report."""

import torch
from models import classifier

import mlirpipe

model, args = classifier()
compiled = mlirpipe.compile(model, args)
torch.testing.assert_close(compiled(*args), model(*args), rtol=1e-4, atol=1e-5)
print(compiled.summary, end="\n\n")

profile = compiled.profile(*args)
print(profile)
profile.to_html("report.html")
profile.to_trace("trace.json")
print("\nWrote report.html, and trace.json for Perfetto.")
