"""The transform ops of the default schedules. Each does one step between upstream's tilings.

The IR is valid, and can be lowered, after every one. Read in this order:

| Module | Job |
|---|---|
| `normalize` | rewrites a kernel as linalg ops whose loops are those to tile |
| `nest`, `loops` | read the ops inside tiled loops, and rebuild those loops with a `Thread` |
| `staging` | operands go through shared memory; then their copies run ahead of their use |
| `multiplying` | the loop along K accumulates in registers; then in blocks, if it is long |
| `storing` | a block's threads compute its tile, and whatever follows it, into global memory |
"""

from mlirpipe.gpu.steps import multiplying, normalize, staging, storing  # noqa: F401
