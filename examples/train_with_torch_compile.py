"""As a backend of torch.compile, mlirpipe keeps weights live and compiles the backward pass too."""

import torch
from models import mlp

import mlirpipe

model, (features,) = mlp()
labels = torch.randint(10, (len(features),))
fast = torch.compile(model.train(), backend="mlirpipe")
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for step in range(21):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(fast(features), labels)
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")

for name, summary in zip(("Forward", "Backward"), mlirpipe.summaries()[-2:], strict=True):
    print(f"\n{name}: {summary}")
