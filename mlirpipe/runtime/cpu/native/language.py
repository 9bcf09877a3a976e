"""Translates a subset of Python to LLVM IR, so that native code needs no C compiler.

Every value is a 64-bit word: a number or an address. `p[i]` is the word at `p + 8 * i`, and
`p.name` is a field of a `Struct`. A string or a function stands for its address. Public
functions are known by their bare names, so one module can replace another's. `//` and `%` round
toward zero, and `>>` is unsigned. A float stands for the bits of a double.
"""

import ast
import ctypes
import inspect
import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeAlias

from mlirpipe.runtime.cpu.architectures import Architecture

Word: TypeAlias = Any
Trailing: TypeAlias = Any
"""As a struct's last field: the address of the words that follow it."""

_FIELDS: dict[str, tuple[int, bool]] = {}
"""By name, which all structs share: a field's position, and whether it is `Trailing`."""


class Struct:
    """A record of words, one for each annotation."""

    WORDS: ClassVar[int]

    def __init_subclass__(cls) -> None:
        fields = [(name, kind == "Trailing") for name, kind in cls.__annotations__.items()]
        for position, (name, is_trailing) in enumerate(fields):
            assert name not in _FIELDS, f"two structs have the field {name}"
            _FIELDS[name] = position, is_trailing
        cls.WORDS = sum(not is_trailing for _, is_trailing in fields)

    @classmethod
    def words(cls, **fields: Any) -> list[Any]:
        return [_word(fields.get(name, 0)) for name in cls.__annotations__][: cls.WORDS]


def _word(value: Any) -> Any:
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value


def array(words: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(words))(*words)


@dataclass(frozen=True, eq=False)
class Static:
    """Words that start at zero, and last as long as the code."""

    count: int

    def __getitem__(self, position: Word) -> Word: ...
    def __setitem__(self, position: Word, value: Word) -> None: ...


@dataclass(frozen=True)
class Primitive:
    """Instructions on the operands `{0}`, `{1}` and so on. They leave their result in `{r}`."""

    text: str

    def __call__(self, *operands: Word) -> Word: ...


class _Library:
    def __getattr__(self, name: str) -> Word:
        return _Imported(name)


@dataclass(frozen=True)
class _Imported:
    name: str


c: Word = _Library()
"""`c.name(...)` calls a function of C. Where that returns an `int`, apply `int32` to the result."""

_AT = "{r}.p = inttoptr i64 {0} to ptr\n"


def _load(bits: int) -> Primitive:
    return Primitive(
        _AT + f"{{r}}.n = load i{bits}, ptr {{r}}.p\n{{r}} = zext i{bits} {{r}}.n to i64"
    )


def _store(bits: int) -> Primitive:
    return Primitive(
        _AT + f"{{r}}.n = trunc i64 {{1}} to i{bits}\nstore i{bits} {{r}}.n, ptr {{r}}.p"
    )


def _overflows(operation: str) -> Primitive:
    return Primitive(
        "{r}.s = call {{i64, i1}} @llvm." + operation + ".with.overflow.i64(i64 {0}, i64 {1})\n"
        "{r}.f = extractvalue {{i64, i1}} {r}.s, 1\n{r} = zext i1 {r}.f to i64"
    )


load = Primitive(_AT + "{r} = load i64, ptr {r}.p")
store = Primitive(_AT + "store i64 {1}, ptr {r}.p")
load8, load16, load32 = map(_load, (8, 16, 32))
store8, store16, store32 = map(_store, (8, 16, 32))
int32 = Primitive("{r}.n = trunc i64 {0} to i32\n{r} = sext i32 {r}.n to i64")
atomic_load = Primitive(_AT + "{r} = load atomic i64, ptr {r}.p acquire, align 8")
atomic_add = Primitive(_AT + "{r} = atomicrmw add ptr {r}.p, i64 {1} acq_rel")
atomic_swap = Primitive(_AT + "{r} = atomicrmw xchg ptr {r}.p, i64 {1} acq_rel")
"""Like `atomic_add`, it returns the word that was there."""
address = Primitive("")
"""Of a field or an element."""
stack = Primitive("{r}.p = alloca i64, i64 {0}, align 16\n{r} = ptrtoint ptr {r}.p to i64")
"""So many words, until the function returns."""
sum_overflows, product_overflows = _overflows("sadd"), _overflows("smul")
rotate_left = Primitive("{r} = call i64 @llvm.fshl.i64(i64 {0}, i64 {0}, i64 {1})")
pause = Primitive("{architecture.spin_hint}")
_BUILT_IN = {
    min: Primitive("{r} = call i64 @llvm.smin.i64(i64 {0}, i64 {1})"),
    max: Primitive("{r} = call i64 @llvm.smax.i64(i64 {0}, i64 {1})"),
}
_ARITHMETIC = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.LShift: "shl", ast.RShift: "lshr"},
}
_RELATIONS = {
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt"},
    **{ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"},
}


class Translation:
    """LLVM IR of the modules' functions, of which a later one replaces an earlier of its name.

    Only those in `exported` are visible, by the names that it gives them.
    """

    def __init__(
        self, modules: Iterable[ModuleType], exported: dict[str, str], architecture: Architecture
    ) -> None:
        self.exported, self.imported, self.architecture = exported, set[str](), architecture
        self._globals: dict[Any, str] = {}
        self._parts: dict[str, str] = {}
        for module in modules:
            for node in ast.parse(inspect.getsource(module)).body:
                if isinstance(node, ast.FunctionDef):
                    text = _Function(self, node, vars(module)).text
                    self._parts[self.symbol(vars(module)[node.name])] = text

    def __str__(self) -> str:
        declarations = [f"declare i64 @{name}(...) nobuiltin" for name in sorted(self.imported)]
        return "\n".join([*self._parts.values(), *declarations])

    def symbol(self, function: FunctionType) -> str:
        name = function.__name__
        owner = function.__module__ if name.startswith("_") else "mlirpipe"
        return "@" + self.exported.get(name, f"{owner}.{name}")

    def address(self, value: Any) -> str:
        if isinstance(value, FunctionType):
            return self.symbol(value)
        if isinstance(value, _Imported):
            self.imported.add(value.name)
            return f"@{value.name}"
        if value not in self._globals:
            self._globals[value] = name = f"@data.{len(self._globals)}"
            self._parts[name] = f"{name} = private {_initializer(value)}, align 64"
        return self._globals[value]


def _initializer(value: Static | str | bytes) -> str:
    if isinstance(value, Static):
        return f"global [{value.count} x i64] zeroinitializer"
    data = (value.encode() if isinstance(value, str) else value) + b"\0"
    escaped = "\\" + data.hex("\\")
    return f'constant [{len(data)} x i8] c"{escaped}"'


class _Function:
    def __init__(self, unit: Translation, node: ast.FunctionDef, names: dict[str, Any]) -> None:
        self._unit, self._names, self._numbers = unit, names, itertools.count()
        parameters = [argument.arg for argument in node.args.args]
        written = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", 0), ast.Store))
        self._locals = {*parameters, *(n.id for n in written if isinstance(n, ast.Name))}
        self._cells = [f"%{name} = alloca i64" for name in sorted(self._locals)]
        self._lines = [f"store i64 %{name}.given, ptr %{name}" for name in parameters]
        self._loops: list[tuple[str, str]] = []
        self._block(node.body)
        linkage = "" if node.name in unit.exported else "internal "
        listed = ", ".join(f"i64 %{name}.given" for name in parameters)
        head = f"define {linkage}i64 {unit.symbol(names[node.name])}({listed}) nounwind {{"
        self.text = "\n".join([head, *self._cells, *self._lines, "ret i64 0", "}"])

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, word in zip(targets, list(map(self._value, values)), strict=True):
                    self._assign(target, word)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value)))
            case ast.Return(result):
                self._end(f"ret i64 {self._value(result) if result else 0}")
            case ast.If(test, body, others):
                yes, no, after = self._labels(3)
                self._branch(test, yes, no)
                for label, statements in ((yes, body), (no, others)):
                    self._start(label)
                    self._block(statements)
                    self._end(f"br label %{after}")
                self._start(after)
            case ast.While(test, body, []):
                self._loop(test, body, [])
            case ast.For(ast.Name(name) as index, ast.Call(ast.Name("range"), bounds), body, []):
                *start, end = map(self._value, bounds)
                self._assign(index, start[0] if start else "0")
                test = ast.Compare(index, [ast.Lt()], [ast.Name(end)])
                self._loop(test, body, ast.parse(f"{name} += 1").body)
            case ast.Break() | ast.Continue():
                self._end(f"br label %{self._loops[-1][isinstance(node, ast.Break)]}")
            case ast.Match(subject, cases):
                self._switch(self._value(subject), cases)
            case _:
                raise SyntaxError(f"native code has no such statement: {ast.unparse(node)}")

    def _loop(self, test: ast.expr, body: list[ast.stmt], step: list[ast.stmt]) -> None:
        head, inside, again, after = self._labels(4)
        self._start(head)
        self._branch(test, inside, after)
        self._loops.append((again, after))
        for label, statements in ((inside, body), (again, step)):
            self._start(label)
            self._block(statements)
        self._loops.pop()
        self._end(f"br label %{head}")
        self._start(after)

    def _switch(self, word: str, cases: list[Any]) -> None:
        after, *labels = self._labels(1 + len(cases))
        pairs = list(zip(cases, labels, strict=True))
        table = [f"i64 {self._value(case.pattern.value)}, label %{label}" for case, label in pairs]
        self._end(f"switch i64 {word}, label %{after} [{' '.join(table)}]")
        for case, label in pairs:
            self._start(label)
            self._block(case.body)
            self._end(f"br label %{after}")
        self._start(after)

    def _assign(self, target: ast.expr, word: str) -> None:
        if isinstance(target, ast.Name):
            self._lines.append(f"store i64 {word}, ptr %{target.id}")
        else:
            self._apply(store, self._place(target), word)

    def _place(self, node: Any) -> str:
        """The address of a field or an element."""
        base = self._value(node.value)
        if isinstance(node, ast.Attribute):
            return self._emit(f"add i64 {base}, {8 * _FIELDS[node.attr][0]}")
        return self._emit(f"add i64 {base}, {self._emit(f'shl i64 {self._value(node.slice)}, 3')}")

    def _value(self, node: ast.expr) -> str:
        if (known := self._known(node)) is not None:
            if isinstance(known, int | float):
                return str(ctypes.c_int64(_word(known)).value)
            return self._emit(f"ptrtoint ptr {self._unit.address(known)} to i64")
        match node:
            case ast.Name(name):
                return self._emit(f"load i64, ptr %{name}") if name in self._locals else name
            case ast.Attribute(_, name) if _FIELDS[name][1]:
                return self._place(node)
            case ast.Attribute() | ast.Subscript():
                return self._apply(load, self._place(node))
            case ast.UnaryOp(ast.USub(), operand):
                return self._emit(f"sub i64 0, {self._value(operand)}")
            case ast.BinOp(left, op, right):
                operands = f"{self._value(left)}, {self._value(right)}"
                return self._emit(f"{_ARITHMETIC[type(op)]} i64 {operands}")
            case ast.Call(callee, [place]) if self._known(callee) is address:
                return self._place(place)
            case ast.Call(callee, arguments):
                return self._call(callee, list(map(self._value, arguments)))
            case ast.IfExp(test, first, second):
                return self._choice(test, first, second)
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self._choice(node, ast.Constant(1), ast.Constant(0))
        raise SyntaxError(f"native code has no such expression: {ast.unparse(node)}")

    def _known(self, node: ast.expr) -> Any:
        """What a constant or a global is, while translating. None for anything else."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name.isidentifier() and name not in self._locals:
                return eval(name, self._names)
            case ast.Attribute(owner, name) if not isinstance(
                found := self._known(owner), Static | bytes | None
            ):
                return getattr(found, name)
        return None

    def _call(self, callee: ast.expr, operands: list[str]) -> str:
        known = self._known(callee)
        if isinstance(known := _BUILT_IN.get(known, known), Primitive):
            return self._apply(known, *operands)
        if known is None:
            function = self._emit(f"inttoptr i64 {self._value(callee)} to ptr")
        else:
            function = self._unit.address(known)
        return self._emit(f"call i64 {function}({', '.join(f'i64 {x}' for x in operands)})")

    def _choice(self, test: ast.expr, first: ast.expr, second: ast.expr) -> str:
        yes, no, after, cell = self._labels(4)
        self._cells.append(f"%{cell} = alloca i64")
        self._branch(test, yes, no)
        for label, value in ((yes, first), (no, second)):
            self._start(label)
            self._lines.append(f"store i64 {self._value(value)}, ptr %{cell}")
            self._end(f"br label %{after}")
        self._start(after)
        return self._emit(f"load i64, ptr %{cell}")

    def _branch(self, test: ast.expr, yes: str, no: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._branch(operand, no, yes)
            case ast.BoolOp(op, [*earlier, last]):
                for operand, rest in zip(earlier, self._labels(len(earlier)), strict=True):
                    self._branch(operand, *((rest, no) if type(op) is ast.And else (yes, rest)))
                    self._start(rest)
                return self._branch(last, yes, no)
            case ast.Compare(left, [relation], [right]):
                operands = f"{self._value(left)}, {self._value(right)}"
                holds = self._emit(f"icmp {_RELATIONS[type(relation)]} i64 {operands}")
            case _:
                holds = self._emit(f"icmp ne i64 {self._value(test)}, 0")
        self._end(f"br i1 {holds}, label %{yes}, label %{no}")

    def _apply(self, primitive: Primitive, *operands: str) -> str:
        result = f"%v.{next(self._numbers)}"
        self._lines.append(
            primitive.text.format(*operands, r=result, architecture=self._unit.architecture)
        )
        return result

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"{(result := f'%v.{next(self._numbers)}')} = {instruction}")
        return result

    def _labels(self, count: int) -> list[str]:
        return [f"b.{next(self._numbers)}" for _ in range(count)]

    def _start(self, label: str) -> None:
        self._lines += [f"br label %{label}", f"{label}:"]

    def _end(self, terminator: str) -> None:
        """What follows is never reached, until the next `_start`."""
        self._lines += [terminator, f"{self._labels(1)[0]}:"]
