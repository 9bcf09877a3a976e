"""A generator's loop. All but `session` is native code, in the subset of `cpu.native.language`.

Read in this order:

| Module | Its job |
|---|---|
| `records` | a model with its cache, a request, and the stages that it goes through |
| `decoding` | takes a request from one stage to the next |
| `passes`, `cache` | one pass of a model over some columns, and the memory that it fills |
| `penalties`, `sampling`, `floats` | from logits to a token |
| `drafting` | guesses the next tokens, so that one pass can check several |
| `session` | Python as the caller |
| `c_entry` | a C program as the caller |
"""
