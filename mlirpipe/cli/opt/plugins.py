"""`--load-pass-plugin`: a Python file whose passes register themselves when it is imported."""

import importlib.util
import sys
from pathlib import Path

from mlirpipe.errors import InputError


def load_plugin(file: str) -> None:
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"cannot open the plugin '{file}': no such file")
    if path.suffix != ".py":
        raise InputError(f"the plugin '{file}' is not a Python file; native plugins cannot load")
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_plugin"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    # Last, so that it can import its neighbours but they cannot hide a library.
    sys.path.append(str(path.parent))
    try:
        specification.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"the plugin '{file}' failed to load: {reason}") from error
