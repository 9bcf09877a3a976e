"""Shows the model's scopes and lines in perf, gdb and Nsight.

One kernel's code serves many layers and models, so its line table holds only sites, and each step
says which line a site is in that call. Names are put in when the code is loaded or exported.

| Module | Its job |
|---|---|
| `naming` | what a copy of a kernel is called, and its lines |
| `elf`, `dwarf` | read and write object files and their line tables |
| `objects`, `ptx` | put the names into an object file, or into PTX |
| `announcing` | tells gdb and perf of the code in this process |
"""
