"""From a PyTorch model to linalg with scopes, and the account of what falls back.

Read in this order:

| Module | Job |
|---|---|
| `graph`, `scopes` | the FX graph that the rest reads, and where each of its ops came from |
| `capture`, `dynamo` | that graph from `torch.export`, and what Dynamo knows about its own |
| `double_backward` | makes second derivatives through `torch.compile` an error |
| `isolation` | keeps a trace from changing the model or disturbing other threads |
| `state`, `watcher` | follow the buffers that a model assigns, from call to call |
| `aliasing`, `strides` | views, in-place ops, and results that depend on memory layout |
| `identity`, `constants` | which weights are the same, their snapshot, and the ops that fold |
| `primitives`, `tracer`, `decompositions` | expand an ATen op into the few ops that reach MLIR |
| `delegation`, `estimates` | which ops are compiled, and the work of those that are not |
| `partition`, `reshapes` | split the graph around its fallback ops |
| `subgraph`, `module_builder`, `linalg_ops`, `element_types` | write a subgraph as linalg |
| `dynamic` | `import_model` with symbolic sizes |
| `failures` | what to say of an exception, and which must never be survived |
"""
