"""The mlirpipe and mlirpipe-opt commands.

Read in this order:

| Module | Its job |
|---|---|
| `main`, `options`, `terminal` | `mlirpipe`, and the options and output that its commands share |
| `programs`, `models` | from MODEL to a program that runs |
| `exported`, `hugging_face`, `linalg` | the kinds of MODEL |
| `run`, `comparing`, `check` | `mlirpipe run` |
| `compile`, `generate`, `import_`, `profile`, `tune`, `records` | the other commands |
| `opt` | `mlirpipe-opt`, which starts in `opt.main` and goes on in `opt.driver` |
"""
