"""Linalg as people write it by hand, each function with the same computation in PyTorch."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F


class Case(NamedTuple):
    text: str
    reference: Callable


def spelled_out(text):
    """`T[5x7]` stands for `tensor<5x7xf32>`, and `T[5x7:i8]` for `tensor<5x7xi8>`."""

    def tensor(match):
        return f"tensor<{match[1]}{'x' if match[1] else ''}{match[2] or 'f32'}>"

    return re.sub(r"T\[([\dx]*)(?::(\w+))?\]", tensor, text)


def function(arguments, results, body, reference):
    """The arguments are %a, %b and so on. `body` defines %r0, %r1 and so on."""
    named = ", ".join(f"%{name}: {kind}" for name, kind in zip("abcdef", arguments, strict=False))
    values, kinds = ", ".join(f"%r{n}" for n in range(len(results))), ", ".join(results)
    text = f"func.func @main({named}) -> ({kinds}) {{\n{body}\nreturn {values} : {kinds}\n}}"
    return Case(spelled_out(text), reference)


def operands(kinds, results=1):
    names = [f"%{name}" for name in "abcdef"[: len(kinds)]]
    parts = [("ins", slice(None, -results)), ("outs", slice(-results, None))]
    return " ".join(
        f"{word}({', '.join(names[part])} : {', '.join(kinds[part])})"
        for word, part in parts
        if kinds[part]
    )


def types(shapes):
    return [shape if shape[0] in "fi" else f"T[{shape.strip('.')}]" for shape in shapes.split()]


def named(op, shapes, reference, after=None):
    """One op whose last operand is its init. `.` is the shape of rank 0."""
    kinds = types(shapes)
    after = f"-> {kinds[-1]}" if after is None else after
    return function(kinds, kinds[-1:], f"%r0 = linalg.{op} {operands(kinds)} {after}", reference)


def maps(loops, spelling):
    each = (f"affine_map<({', '.join(loops)}) -> ({part})>" for part in spelling.split(";"))
    return f"[{', '.join(each)}]"


def generic(loops, spelling, shapes, body, reference, results=1):
    """A loop in capitals is a reduction. In `body`, the elements are %x, %y, %z and %w."""
    kinds = types(shapes)
    elements = [shape.partition(":")[2] or "f32" for shape in shapes.split()]
    iterators = ", ".join('"reduction"' if loop.isupper() else '"parallel"' for loop in loops)
    arguments = ", ".join(f"%{n}: {kind}" for n, kind in zip("xyzw", elements, strict=False))
    text = f"""
      {", ".join(f"%r{n}" for n in range(results))} = linalg.generic
        {{indexing_maps = {maps(loops, spelling)}, iterator_types = [{iterators}]}}
        {operands(kinds, results)} {{
      ^bb0({arguments}):
        {body}
      }} -> ({", ".join(kinds[-results:])})"""
    return function(kinds, kinds[-results:], text, reference)


def elementwise(kind):
    return f"elementwise kind=#linalg.elementwise_kind<{kind}>"


def window(strides, dilations=1, rank=2):
    kind = f"tensor<{rank}xi64>"
    return f"{{strides = dense<{strides}> : {kind}, dilations = dense<{dilations}> : {kind}}}"


def channels_last(operation):
    return lambda x, *others: operation(x.movedim(-1, 1), *others).movedim(1, -1)


def plus_init(operation):
    return lambda *tensors: operation(*tensors[:-1]) + tensors[-1]


def einsum(equation):
    return plus_init(lambda *tensors: torch.einsum(equation, *tensors))


def convolution(layout, **options):
    """`layout` puts the weight's dims in PyTorch's order."""
    return plus_init(channels_last(lambda x, w: F.conv2d(x, w.permute(layout), **options)))


MULTIPLY_ADD = """%p = arith.mulf %x, %y : f32
        %s = arith.addf %z, %p : f32
        linalg.yield %s : f32"""
SUM = "%s = arith.addf %x, %y : f32\nlinalg.yield %s : f32"
COPY = "linalg.yield %x : f32"

CONTRACTIONS = {
    "matmul": named("matmul", "37x29 29x43 37x43", einsum("mk,kn->mn")),
    "matmul_of_ones": named("matmul", "1x1 1x1 1x1", einsum("mk,kn->mn")),
    "matmul_transposed": named(
        f"matmul indexing_maps = {maps('mnk', 'k,m; n,k; m,n')}",
        "19x7 33x19 7x33",
        einsum("km,nk->mn"),
    ),
    "matmul_f64": named("matmul", "9x17:f64 17x5:f64 9x5:f64", einsum("mk,kn->mn")),
    "matmul_f16_to_f32": named(
        "matmul", "9x17:f16 17x20:f16 9x20", lambda a, b, c: a.float() @ b.float() + c
    ),
    "matmul_i8_to_i32": named(
        "matmul", "9x17:i8 17x20:i8 9x20:i32", lambda a, b, c: a.int() @ b.int() + c
    ),
    "quantized_matmul": named(
        "quantized_matmul",
        "5x9:i8 9x11:i8 i32 i32 5x11:i32",
        lambda a, b, a0, b0, c: (a.int() - a0) @ (b.int() - b0) + c,
    ),
    "batch_matmul": named("batch_matmul", "3x7x9 3x9x18 3x7x18", einsum("bmk,bkn->bmn")),
    "batch_reduce": named("batch_reduce_matmul", "3x7x9 3x9x18 7x18", einsum("bmk,bkn->mn")),
    "matvec": named("matvec", "13x35 35 13", einsum("mk,k->m")),
    "vecmat": named("vecmat", "13 13x35 35", einsum("k,kn->n")),
    "dot": named("dot", "1003 1003 .", einsum("k,k->")),
    "mmt4d": named("mmt4d", "2x3x4x2 3x3x8x2 2x3x4x8", einsum("MKmk,NKnk->MNmn")),
    "contract": named(
        f"contract indexing_maps = {maps('abcde', 'a,d,b,e; e,c,d; c,a,b')}",
        "3x4x5x6 6x7x4 7x3x5",
        einsum("adbe,ecd->cab"),
    ),
}

WINDOWS = {
    "conv_1d": named(
        "conv_1d", "40 5 36", plus_init(lambda x, w: F.conv1d(x[None], w[None, None])[0])
    ),
    "conv_nchw": named(
        f"conv_2d_nchw_fchw {window([2, 1])}",
        "2x3x11x9 5x3x3x2 2x5x5x8",
        plus_init(lambda x, w: F.conv2d(x, w, stride=(2, 1))),
    ),
    "conv_nhwc_dilated": named(
        f"conv_2d_nhwc_hwcf {window(1, 2)}",
        "1x12x11x5 3x3x5x19 1x8x7x19",
        convolution((3, 2, 0, 1), dilation=2),
    ),
    "conv_with_input_left_over": named(
        f"conv_2d_nhwc_fhwc {window(3)}",
        "1x10x10x4 6x2x2x4 1x3x3x6",
        convolution((0, 3, 1, 2), stride=3),
    ),
    "conv_grouped": named(
        f"conv_2d_ngchw_gfchw {window(1)}",
        "1x2x3x6x6 2x4x3x3x3 1x2x4x4x4",
        plus_init(
            lambda x, w: F.conv2d(x.flatten(1, 2), w.flatten(0, 1), groups=2).unflatten(1, (2, 4))
        ),
    ),
    "conv_3d": named(
        f"conv_3d_ncdhw_fcdhw {window(1, rank=3)}",
        "1x2x4x5x6 3x2x2x2x3 1x3x3x4x4",
        plus_init(F.conv3d),
    ),
    "depthwise": named(
        f"depthwise_conv_2d_nhwc_hwc {window(2)}",
        "1x9x9x11 3x3x11 1x4x4x11",
        plus_init(
            channels_last(lambda x, w: F.conv2d(x, w.movedim(2, 0)[:, None], None, 2, 0, 1, 11))
        ),
    ),
    "max_pool": named(
        f"pooling_nhwc_max {window(2)}",
        "1x9x9x5 3x3 1x4x4x5",
        lambda x, _, init: channels_last(F.max_pool2d)(x, 3, 2).maximum(init),
    ),
    "sum_pool": named(
        f"pooling_nchw_sum {window(1)}",
        "2x3x6x7 2x3 2x3x5x5",
        lambda x, _, init: 6 * F.avg_pool2d(x, (2, 3), 1) + init,
    ),
}

ELEMENTWISE = {
    "fill": named("fill", "f32 5x7", lambda value, init: torch.full_like(init, value)),
    "copy_that_casts": named("copy", "5x7:i32 5x7", lambda x, _: x.float()),
    "tanh": named(elementwise("tanh"), "3x37 3x37", lambda x, _: x.tanh()),
    "broadcasting_subtract": named(
        f"{elementwise('sub')} indexing_maps = {maps('ij', 'j,i; j; i,j')}",
        "9x5 9 5x9",
        lambda x, y, _: x.T - y,
    ),
    "select": named(elementwise("select"), "21:i1 21 21 21", lambda c, x, y, _: x.where(c, y)),
    "map": named("map {arith.maximumf}", "4x9 4x9 4x9", lambda x, y, _: x.maximum(y), ""),
    "transpose": named(
        "transpose", "3x17x10 10x3x17", lambda x, _: x.permute(2, 0, 1), "permutation = [2, 0, 1]"
    ),
    "broadcast": named(
        "broadcast", "6 3x6x5", lambda x, _: x[:, None].expand(3, 6, 5), "dimensions = [0, 2]"
    ),
    "in_place": generic("i", "i", "19", "%s = math.exp %x : f32\nlinalg.yield %s : f32", torch.exp),
    "rank_0": generic("", " ; ", ". .", SUM, torch.add),
    "bf16": named(elementwise("mul"), "19:bf16 19:bf16 19:bf16", lambda x, y, _: x * y),
    "reverse": generic("ij", "i, 12 - j; i,j", "3x13 3x13", COPY, lambda x, _: x.flip(1)),
    "diagonal": generic("i", "i,i; i", "9x9 9", COPY, lambda x, _: x.diagonal()),
    "upsample": generic(
        "ij",
        "i floordiv 2, j mod 3; i,j",
        "4x3 8x9",
        COPY,
        lambda x, _: x.repeat_interleave(2, 0).repeat(1, 3),
    ),
    "write_diagonal": generic("i", "i; i,i", "6 6x6", COPY, lambda x, y: y.diagonal_scatter(x)),
    "write_strided": generic(
        "i", "i; 2 * i", "6 12", COPY, lambda x, y: y.slice_scatter(x, step=2)
    ),
    "lower_triangle": generic(
        "ij",
        "i,j; i,j",
        "11x11 11x11",
        """%i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %low = arith.cmpi uge, %i, %j : index
        %s = arith.select %low, %x, %y : f32
        linalg.yield %s : f32""",
        lambda x, y: x.tril() + y.triu(1),
    ),
    "branch_in_body": generic(
        "i",
        "i; i",
        "19 19",
        """%less = arith.cmpf olt, %x, %y : f32
        %s = scf.if %less -> f32 { %e = math.erf %x : f32  scf.yield %e : f32 }
          else { scf.yield %y : f32 }
        linalg.yield %s : f32""",
        lambda x, y: x.erf().where(x < y, y),
    ),
    "integer_bits": generic(
        "i",
        "i; i",
        "23:i32 23:i32",
        """%three = arith.constant 3 : i32
        %shifted = arith.shrsi %x, %three : i32
        %rest = arith.remsi %y, %three : i32
        %s = arith.xori %shifted, %rest : i32
        linalg.yield %s : i32""",
        lambda x, y: (x >> 3) ^ y.fmod(3),
    ),
}

REDUCTIONS = {
    "reduce_outer_and_inner": named(
        "reduce {arith.addf}", "5x9x13 9", lambda x, y: x.sum((0, 2)) + y, "dimensions = [0, 2]"
    ),
    "reduce_all": named(
        "reduce {arith.minimumf}", "33x35 .", lambda x, y: x.min().minimum(y), "dimensions = [0, 1]"
    ),
    "any": named(
        "reduce {arith.ori}", "21x2:i1 21:i1", lambda x, y: x.any(1) | y, "dimensions = [1]"
    ),
    "softmax_of_columns": named("softmax dimension(0)", "13x9 13x9", lambda x, _: x.softmax(0)),
    "three_way_product": generic(
        "iJK",
        "i,J; J,K; K; i",
        "7x9 9x11 11 7",
        """%p = arith.mulf %x, %y : f32
        %q = arith.mulf %p, %z : f32
        %s = arith.addf %q, %w : f32
        linalg.yield %s : f32""",
        einsum("ij,jk,k->i"),
    ),
    "reduction_loop_first": generic(
        "Knm", "m,K; K,n; n,m", "7x9 9x18 18x7", MULTIPLY_ADD, einsum("mk,kn->nm")
    ),
    "min_plus": generic(
        "mnK",
        "m,K; K,n; m,n",
        "7x9 9x18 7x18",
        MULTIPLY_ADD.replace("addf", "minimumf").replace("mulf", "addf"),
        lambda a, b, c: (a[:, :, None] + b).amin(1).minimum(c),
    ),
    "order_matters": generic(
        "iK",
        "i,K; i",
        "5x21 5",
        "%s = arith.subf %x, %y : f32\nlinalg.yield %s : f32",
        lambda x, y: x[:, 0::2].sum(1) - x[:, 1::2].sum(1) - y,
    ),
    "argmax": generic(
        "iK",
        "i,K; i; i",
        "7x33 7 7:i64",
        """%k = linalg.index 1 : index
        %at = arith.index_cast %k : index to i64
        %more = arith.cmpf ogt, %x, %y : f32
        %best = arith.select %more, %x, %y : f32
        %where = arith.select %more, %at, %z : i64
        linalg.yield %best, %where : f32, i64""",
        lambda x, y, z: (x.amax(1).maximum(y), x.argmax(1).where(x.amax(1) > y, z)),
        results=2,
    ),
    "row_and_column_sums": generic(
        "IJ",
        "I,J; I; J",
        "7x9 7 9",
        """%row = arith.addf %x, %y : f32
        %column = arith.addf %x, %z : f32
        linalg.yield %row, %column : f32, f32""",
        lambda x, y, z: (x.sum(1) + y, x.sum(0) + z),
        results=2,
    ),
}

PROGRAMS = {
    "layer_with_constants": function(
        types("5x2"),
        types("5x3"),
        """%w = arith.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : T[2x3]
        %half = arith.constant dense<0.5> : T[5x3]
        %product = linalg.matmul ins(%a, %w : T[5x2], T[2x3]) outs(%half : T[5x3]) -> T[5x3]
        %r0 = arith.maximumf %product, %half : T[5x3]""",
        lambda x: (x @ torch.arange(1.0, 7.0).view(2, 3) + 0.5).clamp(min=0.5),
    ),
    "init_used_twice": function(
        types("6x6 6x6"),
        types("6x6 6x6 6x6"),
        """%r0 = linalg.matmul ins(%a, %a : T[6x6], T[6x6]) outs(%b : T[6x6]) -> T[6x6]
        %r1 = linalg.matmul ins(%r0, %b : T[6x6], T[6x6]) outs(%b : T[6x6]) -> T[6x6]
        %r2 = tensor.cast %b : T[6x6] to T[6x6]""",
        lambda a, b: (a @ a + b, (a @ a + b) @ b + b, b),
    ),
    "slices_and_padding": function(
        types("6x8 9x9"),
        types("9x9"),
        """%one = arith.constant 1.0 : f32
        %part = tensor.extract_slice %a[1, 0] [2, 4] [3, 2] : T[6x8] to T[2x4]
        %flat = tensor.collapse_shape %part [[0, 1]] : T[2x4] into T[8]
        %padded = tensor.pad %flat low[1] high[0] {
        ^bb0(%i: index):
          tensor.yield %one : f32
        } : T[8] to T[9]
        %r0 = tensor.insert_slice %padded into %b[0, 4] [9, 1] [1, 1] : T[9] into T[9x9]""",
        lambda a, b: b.select_scatter(F.pad(a[1::3, ::2].flatten(), (1, 0), value=1.0), 1, 4),
    ),
    "pack": function(
        types("7x6 2x2x4x3"),
        types("2x2x4x3"),
        """%zero = arith.constant 0.0 : f32
        %r0 = linalg.pack %a padding_value(%zero : f32) outer_dims_perm = [1, 0]
          inner_dims_pos = [0, 1] inner_tiles = [4, 3] into %b : T[7x6] -> T[2x2x4x3]""",
        lambda a, _: F.pad(a, (0, 0, 0, 1)).view(2, 4, 2, 3).permute(2, 0, 1, 3),
    ),
    "loop_of_matmuls": function(
        types("5x5 5x5"),
        types("5x5"),
        """%c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %c3 = arith.constant 3 : index
        %r0 = scf.for %i = %c0 to %c3 step %c1 iter_args(%x = %b) -> T[5x5] {
          %y = linalg.matmul ins(%a, %x : T[5x5], T[5x5]) outs(%b : T[5x5]) -> T[5x5]
          scf.yield %y : T[5x5]
        }""",
        lambda a, b: a @ (a @ (a @ b + b) + b) + b,
    ),
    "branch_on_tensors": function(
        types("9 i1"),
        types("9"),
        """%r0 = scf.if %b -> T[9] {
          %0 = math.exp %a : T[9]
          scf.yield %0 : T[9]
        } else {
          %0 = arith.negf %a : T[9]
          scf.yield %0 : T[9]
        }""",
        lambda a, condition: a.exp() if condition else -a,
    ),
    "loop_that_swaps": function(
        types("9 9"),
        types("9 9"),
        """%r0, %r1 = affine.for %i = 0 to 3 iter_args(%x = %a, %y = %b) -> (T[9], T[9]) {
          %sum = arith.addf %x, %y : T[9]
          affine.yield %y, %sum : T[9], T[9]
        }""",
        lambda a, b: (a + 2 * b, 2 * a + 3 * b),
    ),
    "bitcast": function(
        types("9"),
        types("9:i32"),
        "%r0 = tensor.bitcast %a : T[9] to T[9:i32]",
        lambda a: a.view(torch.int32),
    ),
    "resource": Case(
        spelled_out("""func.func @main(%a: T[2:i32]) -> T[2:i32] {
          %0 = arith.constant dense_resource<weights> : T[2:i32]
          %1 = arith.addi %a, %0 : T[2:i32]
          return %1 : T[2:i32]
        }
        {-# dialect_resources: {builtin: {weights: "0x040000000100000002000000"}} #-}"""),
        lambda a: a + torch.tensor([1, 2]).int(),
    ),
    "reduction_with_a_ragged_tile_of_one": generic(
        "Kij", "j,i,K; i,j", "3x9x3 9x3", SUM, lambda x, y: x.sum(2).T + y
    ),
    "scalar_result": function(
        types("9 ."),
        types("f32"),
        """%dot = linalg.dot ins(%a, %a : T[9], T[9]) outs(%b : T[]) -> T[]
        %sum = tensor.extract %dot[] : T[]
        %r0 = math.absf %sum : f32""",
        lambda a, b: (a @ a + b).abs(),
    ),
}

CASES = CONTRACTIONS | WINDOWS | ELEMENTWISE | REDUCTIONS | PROGRAMS
