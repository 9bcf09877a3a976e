"""Parses the PTX that LLVM prints into functions, basic blocks and instructions."""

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
        "m8n8 x1 x2 x4 trans m16n8k8 m16n8k16 row col",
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
_FUNCTION = re.compile(
    rf"\.(?:entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>{_NAME})\s*"
    r"\((?P<parameters>[^)]*)\)(?P<directives>[^{;]*)\{"
)
_VARIABLE = re.compile(
    rf"\.(?P<space>shared|global|const|local)\s+\.align\s+(?P<align>\d+)\s+\.(?P<type>\w+)\s+"
    rf"(?P<name>{_NAME})(?:\[(?P<length>\d*)\])?(?:\s*=\s*\{{?(?P<values>[^;}}]*)\}}?)?\s*;"
)
_STATEMENT = re.compile(rf"[\s{{}}]*(?:(?P<label>{_NAME}):(?!:)|(?P<statement>[^;]+);)")
_INSTRUCTION = re.compile(rf"(?:@(?P<not>!)?(?P<guard>{_NAME})\s+)?(?P<name>[\w.:]+)(?P<rest>.*)")
_OPERAND = re.compile(r"[{(][^})]*[})]|[^,\s][^,]*")


def parse(text: str) -> Module:
    text = re.sub(r"//[^\n]*", "", text)
    variables = {match["name"]: _variable(match) for match in _VARIABLE.finditer(text)}
    functions = [
        _function(header, _braced(text, header.end())) for header in _FUNCTION.finditer(text)
    ]
    return Module({function.name: function for function in functions}, variables)


def leaves(operand: Operand) -> list[Operand]:
    """The registers, literals and names in an operand."""
    if isinstance(operand, list):
        return [leaf for part in operand for leaf in leaves(part)]
    return [operand.base] if isinstance(operand, Address) else [operand]


def _braced(text: str, start: int) -> str:
    depth = 1
    for brace in re.finditer(r"[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    raise Fault("the PTX ends inside a function")


def _variable(match: re.Match[str]) -> Variable:
    size = TYPE_BYTES[match["type"]]
    values = [_literal(value.strip()) for value in (match["values"] or "").split(",") if value]
    initial = b"".join((value % 256**size).to_bytes(size, "little") for value in values)
    nbytes = None if match["length"] == "" else size * int(match["length"] or 1)
    return Variable(match["space"], int(match["align"]), nbytes, initial)


def _literal(text: str) -> int:
    return int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)


def _function(header: re.Match[str], body: str) -> Function:
    def names(declarations: str | None) -> list[str]:
        return re.findall(rf"({_NAME})(?:\[\d+\])?\s*(?:,|$)", declarations or "")

    blocks = _basic_blocks(body)
    _find_rejoins(blocks)
    bound = re.search(r"\.(?:max|req)ntid\s+(\d+)(?:,\s*(\d+),\s*(\d+))?", header["directives"])
    max_threads = 1024 if not bound else int(bound[1]) * int(bound[2] or 1) * int(bound[3] or 1)
    result = next(iter(names(header["result"])), None)
    parameters = names(header["parameters"])
    return Function(header["name"], parameters, result, max_threads, blocks, _temporaries(blocks))


def _basic_blocks(body: str) -> list[BasicBlock]:
    blocks, labels = [BasicBlock()], {}
    widths: dict[str, int] = {}
    used_bytes = None
    for match in _STATEMENT.finditer(body):
        if match["label"]:
            labels[match["label"]] = len(blocks)
            blocks.append(BasicBlock())
            continue
        statement = " ".join(match["statement"].split())
        if declaration := re.fullmatch(r"\.reg ?\.(\w+) (.*)", statement):
            for name in declaration[2].split(","):
                widths[name.strip().partition("<")[0]] = TYPE_BYTES[declaration[1]]
        if pragma := re.fullmatch(r'\.pragma "used_bytes_mask (\w+)"', statement):
            used_bytes = int(pragma[1], 0)
        if not statement or statement.startswith("."):
            continue
        instruction = _instruction(statement, widths)
        instruction.used_bytes, used_bytes = used_bytes, None
        if instruction.opcode in ("bra", "ret", "exit"):
            blocks[-1].branch = instruction
            blocks.append(BasicBlock())
        else:
            blocks[-1].instructions.append(instruction)
    for block in blocks:
        if block.branch:
            is_jump = block.branch.opcode == "bra"
            block.target = labels[str(block.branch.operands[0])] if is_jump else len(blocks)
    return blocks


def _instruction(statement: str, widths: dict[str, int]) -> Instruction:
    match = _INSTRUCTION.fullmatch(statement)
    if not match:
        raise Fault(f"the emulator cannot parse `{statement}`")
    opcode, *modifiers = match["name"].split(".")
    if unknown := set(modifiers) - _MODIFIERS - TYPE_BYTES.keys():
        raise Fault(f"the emulator does not know .{unknown.pop()}, in `{statement}`")
    operands = [_operand(text, widths) for text in _OPERAND.findall(match["rest"])]
    guard = Register(match["guard"], 1) if match["guard"] else None
    return Instruction(statement, opcode, modifiers, operands, guard, bool(match["not"]))


def _operand(text: str, widths: dict[str, int]) -> Operand:
    text = text.strip()
    if text[0] in "{(" or "|" in text:
        return [_operand(part, widths) for part in re.findall(r"[^{}(),|\s]+", text)]
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(_operand(base, widths), int(offset or 0))
    if text[0] in "-0123456789":
        return _literal(text)
    width = widths.get(text) or widths.get(text.rstrip("0123456789"))
    return Register(text, width) if width else text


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
