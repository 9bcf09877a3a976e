"""Parses PTX into functions, basic blocks and instructions. It skips nothing but debug lines."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mlirpipe.runtime.gpu.driver import DeviceError


class Fault(DeviceError):
    """A kernel did something that is wrong on a GPU, or that the emulator does not know."""


TYPE_BYTES = {
    "pred": 1,
    "f32x2": 8,
    **{f"{kind}{bits}": bits // 8 for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "tf32": 4, "f32": 4, "f64": 8},
}

_MODIFIERS = {
    modifier
    for group in (
        "rn rz rm rp rna rni rzi rmi rpi approx full ftz sat relu NaN finite infinite notanumber",
        "lo hi wide cc l r wrap clamp eq ne lt le gt ge ls hs equ neu ltu leu gtu geu num nan",
        "global shared shared::cta local const param to nc volatile v2 v4 v8 uni",
        "relaxed cta gpu sys add min max and or xor exch cas noftz",
        "async ca cg commit_group wait_group wait_all sync aligned up down bfly idx",
        "m8n8 x1 x2 x4 trans m16n8k4 m16n8k8 m16n8k16 m16n8k32 satfinite row col warp",
        "init inval arrive expect_tx try_wait parity acquire release cluster mbarrier_init proxy",
        "bulk tensor tile 1d 2d 3d 4d 5d shared::cluster mbarrier::complete_tx::bytes bulk_group",
        "read fence mma_async inc dec",
        " ".join(f"m64n{columns}k{k}" for columns in range(8, 257, 8) for k in (8, 16)),
    )
    for modifier in group.split()
}
"""Any other is refused: to ignore one would be to run a different instruction."""


class Register(NamedTuple):
    name: str
    nbytes: int


class Address(NamedTuple):
    base: "Operand"
    offset: int


Operand = Register | Address | int | str | list["Operand"]
"""An int is a literal's bits, a str names a label, variable or special register."""


@dataclass(eq=False)
class Instruction:
    text: str
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    guard: Register | None = None
    guard_negated: bool = False
    last_uses: list[str] = field(default_factory=list)
    """Registers that are dead afterwards."""
    used_bytes: int | None = None
    """Of a load under the pragma `used_bytes_mask`: a bit for each byte that the program wants."""

    @cached_property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in TYPE_BYTES]

    @cached_property
    def type(self) -> str:
        return self.types[-1]

    def which(self, *choices: str) -> str | None:
        """The first of its modifiers that is among `choices`."""
        return next((modifier for modifier in self.modifiers if modifier in choices), None)


@dataclass(eq=False)
class BasicBlock:
    instructions: list[Instruction] = field(default_factory=list)
    branch: Instruction | None = None
    """The `bra` or `ret` that ends it, if any."""
    target: int | None = None
    """Where that goes. One past the last block is the function's exit."""
    rejoin: int = 0
    """Where threads that part here are sure to meet again: the immediate post-dominator."""


class Variable(NamedTuple):
    space: str
    alignment: int
    nbytes: int | None
    """None for dynamic shared memory."""
    initial: bytes


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[str]
    result: str | None
    max_threads: int
    max_registers: int | None
    blocks: list[BasicBlock]
    temporaries: set[str]
    """Registers that live inside one basic block, so that inactive threads have nothing in them."""

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for block in self.blocks for instruction in block.instructions]


@dataclass(eq=False)
class Module:
    functions: dict[str, Function]
    variables: dict[str, Variable]

    def variables_of(self, entry: Function) -> dict[str, Variable]:
        """Those that `entry`, or a function that it calls, names."""
        names = {
            leaf for i in entry.instructions for leaf in leaves(i.operands) if isinstance(leaf, str)
        }
        found = {name: variable for name, variable in self.variables.items() if name in names}
        for callee in names & self.functions.keys():
            found |= self.variables_of(self.functions[callee])
        return found


_NAME = r"[\w$%]+"
_LINKAGE = r"(?:\.(?:visible|extern|weak)\s+)*"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEBUG_INFO = re.compile(
    r"^[ \t]*\.(?:loc|file)[ \t].*$|\.section\s+\.debug_\w+\s*\{[^}]*\}", re.MULTILINE
)
_HEADER = re.compile(r"\.(?:version|target|address_size)[ \t]+[\w., ]+")
_FUNCTION = re.compile(
    rf"{_LINKAGE}\.(?:entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>{_NAME})\s*"
    r"\((?P<parameters>[^)]*)\)"
    r"(?P<directives>(?:\s*\.(?:maxntid|reqntid|maxnreg|minnctapersm|noreturn)[\d, ]*)*)\s*[{;]"
)
_VARIABLE = re.compile(
    rf"{_LINKAGE}\.(?P<space>shared|global|const|local)\s+\.align\s+(?P<align>\d+)\s+"
    rf"\.(?P<type>\w+)\s+(?P<name>{_NAME})(?:\[(?P<length>\d*)\])?"
    r"(?:\s*=\s*\{?(?P<values>[^;}]*)\}?)?\s*;"
)
_SPACE = re.compile(r"\s*")
_STATEMENT = re.compile(rf"(?P<brace>[{{}}])|(?P<label>{_NAME}):(?!:)|(?P<statement>[^;]*);")
_REGISTERS = re.compile(rf"\.reg ?\.(\w+) ({_NAME}(?:<\d+>)?(?: ?, ?{_NAME}(?:<\d+>)?)*)")
_CALL_PARAMETER = re.compile(rf"\.param (?:\.align \d+ )?\.\w+ {_NAME}(?:\[\d+\])?")
_PRAGMA = re.compile(r'\.pragma "(?:nounroll|used_bytes_mask (\w+))"')
_INSTRUCTION = re.compile(rf"(?:@(?P<not>!)?(?P<guard>{_NAME})\s+)?(?P<name>\w[\w.:]*)(?P<rest>.*)")
_OPERAND = re.compile(r"\[[^]]*\]|[{(][^})]*[})]|[^,\s][^,]*")


def parse(text: str) -> Module:
    text = _DEBUG_INFO.sub("", _COMMENT.sub("", text))
    module = Module({}, {match["name"]: _variable(match) for match in _VARIABLE.finditer(text)})
    text, position = _VARIABLE.sub("", text), 0
    while (position := _after_space(text, position)) < len(text):
        match = _FUNCTION.match(text, position) or _HEADER.match(text, position)
        if not match:
            raise _unparsable(text[position:].partition("\n")[0])
        position = match.end()
        if match[0].endswith("{"):
            body = _Body()
            position = body.read(text, position)
            module.functions[match["name"]] = _function(match, body.blocks)
    return module


def is_barrier_of_a_part(instruction: Instruction) -> bool:
    """Whether threads may have to wait there for others that run other code."""
    if instruction.opcode == "bar":
        return instruction.operands != [0] and "warp" not in instruction.modifiers
    return instruction.opcode == "barrier"


def leaves(operand: Operand) -> list[Operand]:
    """The registers, literals and names in an operand."""
    if isinstance(operand, list):
        return [leaf for part in operand for leaf in leaves(part)]
    return [operand.base] if isinstance(operand, Address) else [operand]


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None
    return space.end()


def _unparsable(text: str) -> Fault:
    return Fault(f"the emulator cannot parse `{text}`")


def _variable(match: re.Match[str]) -> Variable:
    size = TYPE_BYTES[match["type"]]
    values = [_literal(value.strip()) for value in (match["values"] or "").split(",") if value]
    initial = b"".join((value % 256**size).to_bytes(size, "little") for value in values)
    nbytes = None if match["length"] == "" else size * int(match["length"] or 1)
    return Variable(match["space"], int(match["align"]), nbytes, initial)


def _literal(text: str) -> int:
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)


def _function(header: re.Match[str], blocks: list[BasicBlock]) -> Function:
    def names(declarations: str | None) -> list[str]:
        return re.findall(rf"({_NAME})(?:\[\d+\])?\s*(?:,|$)", declarations or "")

    _find_rejoins(blocks)
    bound = re.search(r"\.(?:max|req)ntid\s+(\d+)(?:,\s*(\d+),\s*(\d+))?", header["directives"])
    max_threads = 1024 if not bound else int(bound[1]) * int(bound[2] or 1) * int(bound[3] or 1)
    registers = re.search(r"\.maxnreg\s+(\d+)", header["directives"])
    return Function(
        header["name"],
        names(header["parameters"]),
        next(iter(names(header["result"])), None),
        max_threads,
        int(registers[1]) if registers else None,
        blocks,
        _temporaries(blocks),
    )


@dataclass
class _Scope:
    """What is declared inside one pair of braces."""

    suffix: str
    """Tells its registers from those of the same name outside."""
    widths: dict[str, int] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)


class _Body:
    """Reads the body of a function."""

    def __init__(self) -> None:
        self.blocks = [BasicBlock()]
        self._scopes = [_Scope("")]
        self._branches: list[tuple[BasicBlock, list[_Scope]]] = []
        self._used_bytes: int | None = None

    def read(self, text: str, position: int) -> int:
        """Returns the position after its closing brace."""
        while self._scopes:
            match = _STATEMENT.match(text, _after_space(text, position))
            if not match:
                raise Fault("the PTX ends inside a function")
            position = match.end()
            if match["brace"] == "{":
                self._scopes = [_Scope(f"@{position}"), *self._scopes]
            elif match["brace"]:
                self._scopes = self._scopes[1:]
            elif match["label"]:
                self._scopes[0].labels[match["label"]] = len(self.blocks)
                self.blocks.append(BasicBlock())
            elif statement := " ".join(match["statement"].split()):
                self._directive(statement) if statement[0] == "." else self._add(statement)
        for block, scopes in self._branches:
            block.target = self._target(block.branch, scopes)
        return position

    def _target(self, branch: Instruction | None, scopes: list[_Scope]) -> int:
        assert branch is not None
        if branch.opcode != "bra":
            return len(self.blocks)
        label = str(branch.operands[0])
        for scope in scopes:
            if label in scope.labels:
                return scope.labels[label]
        raise _unparsable(branch.text)

    def _directive(self, statement: str) -> None:
        if declaration := _REGISTERS.fullmatch(statement):
            for name in declaration[2].split(","):
                self._scopes[0].widths[name.strip().partition("<")[0]] = TYPE_BYTES[declaration[1]]
        elif pragma := _PRAGMA.fullmatch(statement):
            self._used_bytes = int(pragma[1], 0) if pragma[1] else None
        elif not _CALL_PARAMETER.fullmatch(statement):
            raise _unparsable(statement)

    def _add(self, statement: str) -> None:
        instruction, block = self._instruction(statement), self.blocks[-1]
        instruction.used_bytes, self._used_bytes = self._used_bytes, None
        if instruction.opcode in ("bra", "ret", "exit"):
            block.branch = instruction
            self._branches.append((block, self._scopes))
        else:
            block.instructions.append(instruction)
        # The machine turns to other threads only between basic blocks.
        if block.branch or is_barrier_of_a_part(instruction):
            self.blocks.append(BasicBlock())

    def _instruction(self, statement: str) -> Instruction:
        match = _INSTRUCTION.fullmatch(statement)
        if not match:
            raise _unparsable(statement)
        opcode, *modifiers = match["name"].split(".")
        if unknown := set(modifiers) - _MODIFIERS - TYPE_BYTES.keys():
            raise Fault(f"the emulator does not know .{unknown.pop()}, in `{statement}`")
        try:
            operands = list(map(self._operand, _OPERAND.findall(match["rest"])))
            guard = self._operand(match["guard"]) if match["guard"] else None
        except ValueError:
            raise _unparsable(statement) from None
        if not isinstance(guard, Register | None):
            raise _unparsable(statement)
        return Instruction(statement, opcode, modifiers, operands, guard, bool(match["not"]))

    def _operand(self, text: str) -> Operand:
        text = text.strip()
        if text[0] in "{(" or "|" in text or "," in text:
            return list(map(self._operand, re.findall(r"[^][{}(),|\s]+", text)))
        if text[0] == "[":
            base, _, offset = text[1:-1].partition("+")
            return Address(self._operand(base), int(offset or 0))
        if text[0] in "-0123456789":
            return _literal(text)
        if not re.fullmatch(r"[\w$%.]+", text):
            raise ValueError(text)
        for scope in self._scopes:
            if width := scope.widths.get(text) or scope.widths.get(text.rstrip("0123456789")):
                return Register(text + scope.suffix, width)
        return text


def _find_rejoins(blocks: list[BasicBlock]) -> None:
    """Post-dominators by the textbook fixed point, with sets as the bits of an int."""
    exit_ = len(blocks)
    after = [(2 << exit_) - 1] * exit_ + [1 << exit_]
    changed = True
    while changed:
        changed = False
        for position, block in reversed(list(enumerate(blocks))):
            common = -1 if block.target is None else after[block.target]
            if not block.branch or block.branch.guard:
                common &= after[position + 1]
            changed |= after[position] != common | 1 << position
            after[position] = common | 1 << position
    owner = {dominators: position for position, dominators in enumerate(after)}
    for position, block in enumerate(blocks):
        block.rejoin = owner.get(after[position] & ~(1 << position), exit_)


def _temporaries(blocks: list[BasicBlock]) -> set[str]:
    """Finds them, and notes where each dies, so that unrolled code holds few arrays at a time."""
    mentions: dict[str, list[tuple[BasicBlock, Instruction]]] = defaultdict(list)
    for block in blocks:
        for instruction in block.instructions + ([block.branch] if block.branch else []):
            for leaf in leaves([*instruction.operands, instruction.guard or 0]):
                if isinstance(leaf, Register):
                    mentions[leaf.name].append((block, instruction))
    found = set()
    for name, places in mentions.items():
        home, first = places[0]
        sources = [leaf.name for leaf in leaves(first.operands[1:]) if isinstance(leaf, Register)]
        if name in sources or any(block is not home or i.guard for block, i in places):
            continue
        found.add(name)
        places[-1][1].last_uses.append(name)
    return found
