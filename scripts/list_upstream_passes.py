"""Rewrite mlirpipe/pipeline/upstream_passes.txt. Run it after changing the torch-mlir version.

The bindings cannot list the registered passes, so this offers the pipeline parser every string in
the library that looks like a pass's name, and keeps those that it knows.
"""

import re
from pathlib import Path

from torch_mlir import _mlir_libs
from torch_mlir.passmanager import PassManager

from mlirpipe import pipeline
from mlirpipe.mlir.context import new_context


def candidates() -> set[str]:
    library = next(Path(_mlir_libs.get_lib_dirs()[0]).glob("libTorchMLIRAggregateCAPI.*"))
    strings = set(re.findall(rb"[a-z][a-zA-Z0-9]*(?:-[a-zA-Z0-9]+)+(?=\0)", library.read_bytes()))
    strings |= set(re.findall(rb"(?<=[\0 ])[a-z][a-z0-9]{2,20}(?=\0)", library.read_bytes()))
    # The linker stores a string that ends another one only once.
    return {text[start:].decode() for text in strings for start in range(len(text) - 2)}


def is_pass(name: str) -> bool:
    try:
        # An unknown second pass stops the parser before it builds the first, which may abort.
        PassManager.parse(f"any({name},no-such-pass)")
    except ValueError as error:
        return "'no-such-pass' does not refer" in str(error)
    return False


if __name__ == "__main__":
    with new_context():
        names = sorted(filter(is_pass, candidates()))
    Path(pipeline.__file__).with_name("upstream_passes.txt").write_text("\n".join(names) + "\n")
