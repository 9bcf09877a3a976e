"""`export_library`: `export` gathers the code and joins it, and `header` declares it."""
