"""The `arch` option of the GPU's passes, and the module attribute that records it."""

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.runtime.gpu.specs import spec_of
from mlirpipe.schedule.target import set_target, target_of

_DEFAULT = "sm_80"
ARCH_HELP = f"the GPU architecture; by default the module's `mlirpipe.target`, or else {_DEFAULT}"


def check_architecture(option: str) -> None:
    if option:
        spec_of(option)


def architecture_of(module: ir.OpView, option: str) -> str:
    """The architecture that `option` selects. Any but the default is recorded on the module."""
    marked = target_of(module) or ""
    is_gpu = marked.startswith("sm_")
    arch = spec_of(option or (marked if is_gpu else _DEFAULT)).arch
    if is_gpu:  # Code that is scheduled for one GPU may be lowered for another.
        del module.operation.attributes[attrs.TARGET]
    if marked or arch != _DEFAULT:
        set_target(module, arch)
    return arch
