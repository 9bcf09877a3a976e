"""Floating point for native code. A word holds the bits of a double."""

from mlirpipe.runtime.cpu.native.language import Primitive

_AT = "{r}.p = inttoptr i64 {0} to ptr\n"
_FIRST = "{r}.a = bitcast i64 {0} to double\n"
_SECOND = "{r}.b = bitcast i64 {1} to double\n"
_RESULT = "\n{r} = bitcast double {r}.d to i64"
_TRUTH = "\n{r} = zext i1 {r}.t to i64"


def _binary(name: str) -> Primitive:
    return Primitive(_FIRST + _SECOND + "{r}.d = " + name + " double {r}.a, {r}.b" + _RESULT)


subtract, multiply, divide = map(_binary, ("fsub", "fmul", "fdiv"))
exp = Primitive(_FIRST + "{r}.d = call double @llvm.exp.f64(double {r}.a)" + _RESULT)
is_less = Primitive(_FIRST + _SECOND + "{r}.t = fcmp olt double {r}.a, {r}.b" + _TRUTH)
is_nan = Primitive(_FIRST + "{r}.t = fcmp uno double {r}.a, 0.0" + _TRUTH)
to_int = Primitive(_FIRST + "{r} = fptosi double {r}.a to i64")
from_int = Primitive("{r}.d = sitofp i64 {0} to double" + _RESULT)
load_float32 = Primitive(
    _AT + "{r}.f = load float, ptr {r}.p\n{r}.d = fpext float {r}.f to double" + _RESULT
)
store_float32 = Primitive(
    _AT + _SECOND + "{r}.f = fptrunc double {r}.b to float\nstore float {r}.f, ptr {r}.p"
)

BLOCK = 16
are_all_less = Primitive(
    _AT + _SECOND + "{r}.f = fptrunc double {r}.b to float\n"
    "{r}.o = insertelement <16 x float> poison, float {r}.f, i32 0\n"
    "{r}.s = shufflevector <16 x float> {r}.o, <16 x float> poison, <16 x i32> zeroinitializer\n"
    "{r}.v = load <16 x float>, ptr {r}.p, align 4\n"
    "{r}.c = fcmp olt <16 x float> {r}.v, {r}.s\n"
    "{r}.m = bitcast <16 x i1> {r}.c to i16\n{r}.t = icmp eq i16 {r}.m, -1" + _TRUTH
)
"""Whether the `BLOCK` float32 numbers at an address are all below a number. NaN is not."""
