"""Generators: a transformers model's own code as a compiled step, in a native loop.

Read in this order. Only the first four and `profiling` import torch or transformers.

| Module | Its job |
|---|---|
| `caches` | finds what a model caches, and gives it a cache of the step's inputs |
| `functions` | the step and the encoder, as functions to trace |
| `routing` | spells the choice of experts so that it compiles |
| `compiling` | compiles them, until every size is served |
| `generator` | `generate` and `chat`, on the loop in `runtime.loop` |
| `settings`, `prompts` | transformers' keywords and inputs, as the loop takes them |
| `hooks` | what a call does in Python between steps |
| `speech` | the prompts and results of a model whose configuration lists languages |
| `text` | the tokenizer and the chat template |
| `profiling`, `kernels` | profiles of a prompt and of a step; a loaded generator's kernels |
"""
