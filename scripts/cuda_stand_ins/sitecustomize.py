"""Python imports this at its start, if this folder is on its path."""

import driver_library
import torch_ops

torch_ops.install()
driver_library.install()
