"""The native entry of programs. It is written in a subset of Python, which LLVM compiles.

Read in this order:

| Module | Its job |
|---|---|
| `language` | the subset, and its translation to LLVM IR |
| `layout` | the instructions, and the records that the other modules share |
| `interpreter` | runs a program's instructions |
| `tensors` | makes, copies and frees the tensors between plans |
| `arguments` | tensors as plain records, for callers that have no objects |
| `plans`, `workers` | lay out one plan, and share its kernels among threads |
| `arenas`, `pool` | the memory and the threads that are kept between calls |
| `host` | what the interpreter asks of its caller, which is one of the next two |
| `python_host`, `python_calls` | Python as the caller: its tensors, and its calls |
| `c_host` | a C program as the caller |
| `features_of_x86`, `features_of_arm` | whether that program's CPU has the instructions |
| `checksum` | of a file's blocks |
"""
