"""`export_library`: `export` gathers the code, `elf` joins it, and `header` declares it."""
