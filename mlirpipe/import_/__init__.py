"""From a PyTorch model to linalg with scopes, and the account of what falls back.

Read in this order:

| Module | Its job |
|---|---|
| `checkpoint`, `mapped_weights` | a transformers model from its files |
| `capture` | a trace from `torch.export` or Dynamo |
| `graph` | our form of that trace: its rewrites, and what is compiled |
| `sizes` | sizes that vary, and their guards |
| `decompositions` | expand an ATen op into a few primitives |
| `linalg` | write primitives as MLIR |
| `failures` | what to say of an exception, and which must never be survived |
"""
