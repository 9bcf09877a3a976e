"""Builds what a CUDA build of torch links to, in place of NVIDIA's libraries.

One library defines every function. Each of NVIDIA's names is an empty library that depends on it,
and declares the versions of symbols that the loader looks for there.
"""

import hashlib
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

_RUNTIME = Path(__file__).with_name("runtime.c")
_IS_NVIDIAS = re.compile(r"(lib|_*)(cu|nv|nccl)|(?!.*c10d).*nvshmem").match
_COMPUTES = re.compile(r"cudnn|cufft|cusolver|cusparse|cublas.*(gemm|gemv|dot|matmul$)", re.I).match
"""These fail, where the others do nothing and succeed."""


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def _wanted(files: list[Path]) -> tuple[set[str], dict[str, set[str]]]:
    """The functions, and for each library its versions."""
    missing = re.findall(r" U (\w+)", _output("nm", "--dynamic", "--undefined-only", *files))
    versions: dict[str, set[str]] = defaultdict(set, {"libcuda.so.1": set()})
    headers = _output("objdump", "--private-headers", *files)
    for name in filter(_IS_NVIDIAS, re.findall(r"NEEDED +(\S+)", headers)):
        versions.setdefault(name, set())
    for name, lines in re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", headers):
        if _IS_NVIDIAS(name):
            versions[name].update(line.split()[-1] for line in lines.splitlines())
    return set(filter(_IS_NVIDIAS, missing)), versions


def build(site: Path) -> Path:
    """Returns their folder, which is inside `site` and is built once."""
    sources = _RUNTIME.read_bytes() + Path(__file__).read_bytes()
    folder = site / f"stand-ins-{hashlib.sha256(sources).hexdigest()[:8]}"
    if (done := folder / "done").exists():
        return folder
    folder.mkdir(exist_ok=True)
    functions, versions = _wanted(sorted((site / "torch").glob("lib/*.so*")))
    stubs, script, shared = folder / "stubs.c", folder / "versions", folder / "libstand_ins.so"
    stub = "__attribute__((weak)) long {}(void) {{ return {:d}; }}\n".format
    stubs.write_text("".join(stub(name, bool(_COMPUTES(name))) for name in functions))
    link = "gcc", "-shared", "-fPIC", f"-I{find_nvidia_header_directory('cudart')}"
    _output(*link, _RUNTIME, stubs, "-o", shared)
    for name, own in versions.items():
        script.write_text("".join(f"{version} {{}};" for version in own or ["none"]))
        options = f"-Wl,-soname,{name},--version-script,{script},--no-as-needed"
        _output(*link, options, shared, "-o", folder / name)
    done.touch()
    return folder
