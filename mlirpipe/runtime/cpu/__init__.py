"""Turns a program into its native entry, which drives a GPU's plans too.

Read in this order:

| Module | Its job |
|---|---|
| `native` | the interpreter, and the instructions that it runs |
| `image` | writes those instructions |
| `assembly`, `plan_assembly` | the instructions of a program, and of one plan |
| `linker` | puts the interpreter and kernels into this process |
"""
