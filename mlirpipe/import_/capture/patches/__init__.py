"""All that mlirpipe changes in torch. `tests/test_patches.py` fails if torch changes under one.

Read in this order:

| Module | What it changes | For how long |
|---|---|---|
| `isolation` | other threads keep the model's real weights, and bypass the tracer | a trace |
| `export` | export's guards on sizes, generated code, a warning, and `scan`'s copies | a trace |
| `padding_masks` | transformers does not read a padding mask to see if it can drop it | a trace |
| `source_lines` | the line that the tracer notes for each op | a trace |
| `disabling` | the tracer notes the ops under the user's `torch.compiler.disable` | a trace |
| `plain_sizes` | a symbolic size passes for an `int` | a trace |
| `gradients` | `torch.func.grad` is traced below autograd | a trace |
| `kernels` | the Python kernels of ops, for the next two | a trace |
| `whole_resizes` | AOTAutograd does not decompose resizes | a trace |
| `gpu_training` | for a GPU, dropout and attention are traced as functions of a seed | a trace |
| `autograd_cache` | the key under which AOTAutograd keeps a trace | a trace |
| `double_backward` | differentiating a compiled backward graph is an error | one graph |
| `wrapper_guards` | Dynamo's guards on frozen tensor subclasses | one graph |
| `checkpoints` | for us, checkpoints may have side effects, and hooks break early | the process |
| `hooks` | optimisers report their steps, and Dynamo skips our own hook | the process |
"""
