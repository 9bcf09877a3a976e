"""Exports programs as a library for C: an object file, a header, and a file of weights."""

import re
from collections.abc import Hashable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.rounding import round_up
from mlirpipe.runtime.cpu.architectures import AARCH64, X86_64, Architecture
from mlirpipe.runtime.cpu.assembly import assemble
from mlirpipe.runtime.cpu.linker import CORE, object_code
from mlirpipe.runtime.cpu.native import c_host, features_of_arm, features_of_x86, host
from mlirpipe.runtime.cpu.native import checksum as summing
from mlirpipe.runtime.cpu.native.arguments import MAX_RANK
from mlirpipe.runtime.cpu.native.c_host import Exported, Library, Status
from mlirpipe.runtime.cpu.native.language import Translation
from mlirpipe.runtime.cpu.native.layout import PAGE, Image
from mlirpipe.runtime.files.archive import checksum, on_pages
from mlirpipe.runtime.files.replacing import replacing
from mlirpipe.runtime.files.saved import Saved, features_of, to_stored
from mlirpipe.runtime.library.header import generator_header, header_for
from mlirpipe.runtime.loop import c_entry, records, session
from mlirpipe.runtime.program.generator import GeneratorSpec
from mlirpipe.runtime.program.plan import CPU_ENTRY, KernelCode, Step
from mlirpipe.runtime.program.program import CallOp, Program, RunPlan, Stored
from mlirpipe.runtime.symbols import elf, objects
from mlirpipe.runtime.symbols.naming import Naming, copy_for

_FUNCTIONS = {
    "open_model": "open",
    "set_threads": "set_threads",
    "run_model": "run",
    "free_outputs": "free_outputs",
    "reset_model": "reset",
    "close_model": "close",
}
_OF_GENERATORS = {
    **{own: _FUNCTIONS[own] for own in ("open_model", "set_threads", "close_model")},
    **{"default_settings": "default_settings", "generate": "generate"},
}
_STATUSES = {MemoryError: Status.OUT_OF_MEMORY, OutOfRangeError: Status.OUT_OF_RANGE}
_OUTCOMES = {
    records.Outcome.NO_MEMORY: Status.OUT_OF_MEMORY,
    records.Outcome.PAST_CONTEXT: Status.OUT_OF_RANGE,
    records.Outcome.BAD_SCORES: Status.BAD_INPUT,
}
_FEATURE_TESTS = {X86_64: features_of_x86, AARCH64: features_of_arm}


def export_library(
    saved: Saved,
    folder: str | PathLike[str],
    name: str = "model",
    settings: Mapping[str, Any] | None = None,
) -> None:
    """A generator needs its default `settings`: the loop's own, and `first_token`."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the library's name must be an identifier of C, not {name!r}")
    if saved.target != "cpu":
        raise InputError(f"only CPU programs can be exported for C; this is for {saved.target}")
    programs, spec = to_stored(saved).levels[0], saved.generator
    programs = programs if spec else _with_one_signature(programs)
    exporter = _Exporter(saved.architecture)
    records = [word for program in programs for word in exporter.record(program)]
    blocks = list(exporter.blocks.values()) or [np.zeros(1, np.uint8)]
    path = Path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    with replacing(weights := path / f"{name}.weights") as file:
        file.writelines(on_pages(blocks))
    written, features = np.memmap(weights, mode="r"), features_of(programs)
    complaint = f"the model needs a CPU with {', '.join(features)}"
    library = Library.words(
        file_bytes=len(written),
        file_checksum=checksum(written),
        cpu_bits=exporter.words(saved.architecture.masks_for(features)),
        cpu_complaint=exporter.text(complaint),
        programs=exporter.words(records),
        program_count=len(programs),
        output_count=len(programs[0].outputs),
        has_state=any(program.state for program in programs),
        generating=exporter.generating(spec, len(programs), settings or {}) if spec else 0,
    )
    with replacing(path / f"{name}.o") as file:
        file.write(exporter.object_file(library, name, bool(spec)))
    with replacing(path / f"{name}.h") as file:
        file.write((generator_header(name) if spec else header_for(programs, name)).encode())


def _with_one_signature(programs: Sequence[Program]) -> list[Program]:
    """C has no keywords or flags, so it gets the programs that are called as the first is."""

    def signature(program: Program) -> Any:
        given = program.signature
        return given and (given.arguments, given.keywords, len(program.outputs))

    return [program for program in programs if signature(program) == signature(programs[0])]


class _InFile(NamedTuple):
    offset: int


def translation(name: str, generates: bool, architecture: Architecture) -> Translation:
    functions = _OF_GENERATORS if generates else _FUNCTIONS
    exported = {own: f"{name}_{suffix}" for own, suffix in functions.items()}
    modules = [*CORE, summing, host, c_host, _FEATURE_TESTS[architecture]]
    modules += [*session.MODULES, c_entry] * generates
    return Translation(modules, exported | {"barrier": "GOMP_barrier"}, architecture)


class _Exporter:
    """The assembler's host. An address is the text of an LLVM constant, or a place in the file."""

    count_writes: int | None = None

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.blocks: dict[int, np.ndarray] = {}
        self._places: dict[int, _InFile] = {}
        self._end = 0
        self._kernels: dict[tuple[bytes, Hashable], tuple[str, list[Step]]] = {}
        self._globals: list[str] = []

    def kernel_address(self, code: KernelCode, step: Step) -> Hashable:
        new = f"mlirpipe_kernel_{len(self._kernels)}"
        name, steps = self._kernels.setdefault((code.code, copy_for(step)), (new, []))
        steps.append(step)
        return f"ptrtoint (ptr @{name} to i64)"

    def data_address(self, tensor: Stored) -> Hashable:
        if (key := id(tensor.memory)) not in self.blocks:
            self.blocks[key], self._places[key] = tensor.memory, _InFile(self._end)
            self._end += round_up(len(tensor.memory), PAGE)
        return self._places[key]

    def constant(self, value: Any) -> Stored:
        if not isinstance(value, Stored):
            raise InputError(f"a library for C takes and returns only tensors, not {value!r}")
        return value

    def operator(self, call: CallOp) -> NoReturn:
        work = call.record or call.operator.name
        raise InputError(f"a library for C has no PyTorch, which would have to run {work}")

    def executor(self, call: RunPlan) -> None:
        return None

    def record(self, program: Program) -> list[Any]:
        """The words of an `Exported`."""
        _refuse_unusable(program)
        image = assemble(program, self)
        if image.rank > MAX_RANK:
            raise InputError(f"a library for C has tensors of at most {MAX_RANK} dimensions")
        code, fields = image.finish()
        weights = [n for n, word in enumerate(image.initial) if isinstance(word, _InFile)]
        initial = [word.offset if isinstance(word, _InFile) else word for word in image.initial]
        failures = [
            word
            for kind, text in image.failures
            for word in (_STATUSES.get(kind, Status.BAD_INPUT), self.text(text))
        ]
        template = Image.words(code=self.words(code), initial=self.words(initial), **fields)
        return Exported.words(
            template=self.words(template),
            weight_positions=self.words(weights),
            weight_count=len(weights),
            failures=self.words(failures),
        )

    def generating(self, spec: GeneratorSpec, programs: int, settings: Mapping[str, Any]) -> Any:
        """A `Generating`."""
        fields, operands = session.decoder_fields(spec, programs), session.operand_words(spec)
        lists = {name: self.words([*settings[name], -1]) for name in records.LISTS}
        outcomes = [
            word
            for each in records.Outcome
            for word in (_OUTCOMES.get(each, Status.OK), self.text(records.MESSAGES.get(each, "")))
        ]
        record = c_entry.Generating.words(
            empty_decoder=self.words(
                records.Decoder.words(**fields, operands=self.words(operands))
            ),
            usual_settings=self.words(records.Settings.words(**{**settings, **lists})),
            first_token=settings["first_token"],
            outcomes=self.words(outcomes),
        )
        return self.words(record)

    def words(self, words: Sequence[Any], name: str | None = None) -> Any:
        listed = ", ".join(f"i64 {w if isinstance(w, str) else int(w)}" for w in words)
        return self._define(f"[{len(words)} x i64] [{listed}]", name)

    def text(self, text: str) -> Any:
        data = text.encode() + b"\0"
        return self._define(f'[{len(data)} x i8] c"\\{data.hex(chr(92))}"')

    def object_file(self, library: list[Any], name: str, generates: bool) -> bytes:
        self.words(library, "mlirpipe_library")
        declared = [f"declare void @{kernel}()" for kernel, _ in self._kernels.values()]
        unit = translation(name, generates, self._architecture)
        modules = str(unit), "\n".join(self._globals + declared)
        codes = [object_code(text, 2, self._architecture) for text in modules]
        parts = [(elf.ObjectFile(code), dict[str, str]()) for code in codes]
        parts += [
            (objects.named(code, Naming(steps)).file, {CPU_ENTRY: kernel})
            for (code, _), (kernel, steps) in self._kernels.items()
        ]
        return elf.join(parts, [each for own, each in unit.exported.items() if own != "barrier"])

    def _define(self, constant: str, name: str | None = None) -> str:
        linkage, name = "" if name else "private ", name or f"data.{len(self._globals)}"
        self._globals.append(f"@{name} = {linkage}constant {constant}, align 8")
        return f"ptrtoint (ptr @{name} to i64)"


def _refuse_unusable(program: Program) -> None:
    for position, spec in enumerate(program.inputs):
        if spec is None:
            raise InputError(f"a library for C takes only plain tensors, unlike input {position}")
        shape, _, strides, _ = spec.at(program.example_sizes)
        row_major = np.cumprod([1, *shape[:0:-1]])[::-1]
        pairs = zip(shape, strides, row_major, strict=False)
        if program.needs_strides and any(n > 1 and given != own for n, given, own in pairs):
            raise InputError(f"C passes input {position} row-major: compile with such an example")
