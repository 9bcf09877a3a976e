"""Runs Python with a CUDA build of torch, on a machine with no GPU. It needs gcc and binutils.

    pip install --no-deps --target build/cuda 'torch===2.13.0'
    python scripts/cuda_stand_ins build/cuda scripts/check_on_cuda.py

The first argument is the folder of that torch, and the rest are Python's. torch and cuda-bindings
are the real ones, so tensors, tracing and the launcher take their CUDA routes. NVIDIA's libraries
are stand-ins that pose as an H100: its memory is the host's, torch's ops run on the CPU, and our
kernels in the emulator. That shows nothing about speed, or about what hardware does.
"""

import os
import sys
from pathlib import Path

from libraries import build

if len(sys.argv) < 3 or not Path(sys.argv[1], "torch/lib/libtorch_cuda.so").exists():
    sys.exit(__doc__)
here, site = Path(__file__).resolve().parent, Path(sys.argv[1]).resolve()
root = here.parent.parent
os.environ["LD_LIBRARY_PATH"] = str(build(site))
# Through `sitecustomize`, the tuner's workers get the stand-ins too.
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (site, here, root / "benchmarks", root)))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
