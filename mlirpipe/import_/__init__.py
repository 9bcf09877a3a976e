"""From a PyTorch model to linalg with scopes, and the account of what falls back.

Read in this order:

| Module | Job |
|---|---|
| `graph`, `scopes` | the FX graph that the rest reads, and where each of its ops came from |
| `symbols`, `sym_numbers` | sizes that vary, their guards, and how decompositions compute on them |
| `capture`, `dynamo` | a trace from `torch.export`, and what Dynamo knows about its own |
| `exported`, `tracing` | read an exported program; run a tracer and report its failure |
| `traced_call`, `gradients` | call the model under export; below autograd, if it differentiates |
| `exported_guards`, `plain_sizes` | an exported program's conditions; symbols that look like ints |
| `wrappers`, `packed_layers` | the plain tensors inside quantised weights |
| `wrapper_guards` | cheaper guards on such weights, if they are frozen |
| `dynamic_shapes` | which sizes the user lets vary |
| `copying`, `traced_sizes` | turn a trace and its sympy sizes into our graph |
| `double_backward` | makes second derivatives through `torch.compile` an error |
| `whole_resizes` | keeps AOTAutograd from decomposing resizes |
| `isolation` | keeps a trace from changing the model or disturbing other threads |
| `state`, `watcher` | follow the buffers that a model assigns, from call to call |
| `places`, `python_state` | find and undo what a call changes in Python objects |
| `provenance`, `stage` | tell whether two traced calls compute the same |
| `rehearsal`, `stores` | refuse such changes if they matter, or repeat them |
| `aliasing`, `strides`, `layouts` | views, in-place ops, and results that depend on memory layout |
| `identity`, `constants` | which weights are the same, their snapshot, and the ops that fold |
| `weight_stamp` | notices that frozen weights have changed |
| `preparing` | rewrites the graph first, with `equalities`, `attention_operands` and `dropout` |
| `saved_layouts` | the layout of what a forward graph saves for its backward graph |
| `primitives`, `tracer`, `decompositions` | expand an ATen op into the few ops that reach MLIR |
| `delegation`, `estimates` | which ops are compiled, and the work of those that are not |
| `partition`, `reshapes`, `updates` | split the graph around fallbacks, and place its results |
| `subgraph`, `module_builder`, `linalg_ops`, `element_types` | write a subgraph as linalg |
| `size_arguments` | a subgraph's symbols as arguments of its function |
| `failures` | what to say of an exception, and which must never be survived |
"""
