"""Gets a graph from PyTorch.

Read in this order:

| Module | Its job |
|---|---|
| `capture`, `dynamo` | a trace from `torch.export`, and what Dynamo knows about its own |
| `dynamo_summary` | the account of Dynamo's graphs, and of what it leaves in eager |
| `tracing`, `traced_call` | call the model under a tracer, and report its failure |
| `exported`, `exported_guards` | read an exported program, and its conditions on sizes |
| `dynamic_shapes` | which sizes the user lets vary |
| `copying` | turns a trace into our graph |
| `stored_graph` | a trace as bytes, for AOTAutograd's cache |
| `wrappers`, `packed_layers` | the plain tensors inside quantised weights |
| `saved_layouts` | the layout of what a forward graph saves for its backward graph |
| `state` | what a model keeps from call to call |
| `patches` | all that mlirpipe changes in torch |
"""
