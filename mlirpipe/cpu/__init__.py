"""The CPU target.

Read in this order:

| Module | Its job |
|---|---|
| `target` | the pipeline |
| `machines` | what it knows of the processor |
| `schedules` | a strategy for each kernel |
| `ops` | the transform ops that schedules use |
| `lowering` | from a scheduled kernel to object code |
"""
