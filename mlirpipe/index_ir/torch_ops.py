"""What each arith and math op means, as a torch function."""

from collections.abc import Callable

import torch
from torch import Tensor

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import bits

DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _unsigned(x: Tensor) -> Tensor:
    """The unsigned value of `x`, as an int64. Values from 2^63 on stay negative."""
    width = bits(_NAMES[x.dtype])
    return x.long() & (2**width - 1) if width < 64 else x


def _signed(x: Tensor) -> Tensor:
    return -x.long() if x.dtype == torch.bool else x


def _unsigned_order(x: Tensor) -> Tensor:
    return _unsigned(x) ^ torch.iinfo(torch.int64).min


def _shift_right_unsigned(x: Tensor, amount: Tensor) -> Tensor:
    x, amount = _unsigned(x), amount.long()
    return torch.where(amount == 0, x, ((x >> 1) & torch.iinfo(torch.int64).max) >> (amount - 1))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("addf", "addi"), torch.add),
    **dict.fromkeys(("subf", "subi"), torch.sub),
    **dict.fromkeys(("mulf", "muli"), torch.mul),
    **dict.fromkeys(("remf", "remsi"), torch.fmod),
    **dict.fromkeys(("absf", "absi"), torch.abs),
    **dict.fromkeys(("powf", "fpowi", "ipowi"), torch.pow),
    **dict.fromkeys(("maximumf", "maxsi"), torch.maximum),
    **dict.fromkeys(("minimumf", "minsi"), torch.minimum),
    **dict.fromkeys(("extf", "truncf", "fptosi"), lambda x: x),
    **dict.fromkeys(("extsi", "sitofp"), _signed),
    **dict.fromkeys(("extui", "uitofp"), _unsigned),
    "fptoui": lambda x: x.long(),
    "divf": torch.div,
    "negf": torch.neg,
    "maxnumf": torch.fmax,
    "minnumf": torch.fmin,
    "andi": torch.bitwise_and,
    "ori": torch.bitwise_or,
    "xori": torch.bitwise_xor,
    "shli": torch.bitwise_left_shift,
    "shrsi": torch.bitwise_right_shift,
    "shrui": _shift_right_unsigned,
    "divsi": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floordivsi": torch.floor_divide,
    "ceildivsi": lambda a, b: -torch.floor_divide(-a, b),
    "divui": lambda a, b: _unsigned(a) // _unsigned(b),
    "remui": lambda a, b: _unsigned(a) % _unsigned(b),
    "maxui": lambda a, b: torch.where(_unsigned_order(a) > _unsigned_order(b), a, b),
    "minui": lambda a, b: torch.where(_unsigned_order(a) < _unsigned_order(b), a, b),
    "select": torch.where,
    "fma": lambda a, b, c: a.double() * b.double() + c.double(),
    "roundeven": torch.round,
    "round": lambda x: torch.where((x - x.trunc()).abs() >= 0.5, x.trunc() + x.sign(), x.trunc()),
    "cbrt": lambda x: x.abs().double().pow(1 / 3).copysign(x),
}
_SAME_NAME = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "floor", "ceil", "trunc", "copysign"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "isnan", "isinf", "isfinite"),
}


def _compare_integers(predicate: int, left: Tensor, right: Tensor) -> Tensor:
    if predicate >= scalar.ULT:
        left, right = _unsigned_order(left), _unsigned_order(right)
        predicate += scalar.SLT - scalar.ULT
    tests = (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
    return tests[predicate](_signed(left), _signed(right))


def _compare_floats(predicate: int, left: Tensor, right: Tensor) -> Tensor:
    """The predicates run: false, oeq, ogt, oge, olt, ole, one, ord, then the same or unordered."""
    unordered = left.isnan() | right.isnan()
    tests = (torch.eq, torch.gt, torch.ge, torch.lt, torch.le, torch.ne)
    if 1 <= predicate <= 6:
        return tests[predicate - 1](left, right) & ~unordered
    if 8 <= predicate <= 13:
        return tests[predicate - 8](left, right) | unordered
    return {0: unordered & False, 7: ~unordered, 14: unordered, 15: unordered | True}[predicate]


def apply(op: str, operands: list[Tensor], dtype: str, predicate: int | str | None) -> Tensor:
    name = op.partition(".")[2]
    if isinstance(predicate, int):
        return (_compare_floats if name == "cmpf" else _compare_integers)(predicate, *operands)
    if name == "bitcast":
        return operands[0].view(DTYPES[dtype])
    if name == "trunci":
        return (operands[0] & 1 if dtype == "i1" else operands[0]).to(DTYPES[dtype])
    if name not in _FUNCTIONS and name not in _SAME_NAME:
        raise CompileError(f"{op} cannot be evaluated at compile time")
    return (_FUNCTIONS.get(name) or getattr(torch, name))(*operands).to(DTYPES[dtype])
