"""The emulator's mma and ldmatrix against the PTX ISA manual, with none of our lowering involved.

Each function below is the manual's rule for where element i of a lane lies, with
`group = laneid >> 2` and `member = laneid % 4`.
"""

import pytest
import torch
from ptx_programs import run


def half_a(group, member, i):
    return group if i in (0, 1, 4, 5) else group + 8, member * 2 + (i & 1) + (8 if i >= 4 else 0)


def half_b(group, member, i):
    return member * 2 + (i & 1) + (8 if i >= 2 else 0), group


def tf32_a(group, member, i):
    return group if i in (0, 2) else group + 8, member if i in (0, 1) else member + 4


def tf32_b(group, member, i):
    return member if i == 0 else member + 4, group


def accumulator(group, member, i):
    return group if i < 2 else group + 8, member * 2 + (i & 1)


def fragments(matrix, rule):
    """A row for each lane, holding its elements from low to high."""
    elements = range(matrix.numel() // 32)
    return torch.stack(
        [
            torch.stack([matrix[rule(lane >> 2, lane % 4, i)] for i in elements])
            for lane in range(32)
        ]
    )


@pytest.mark.parametrize(
    ("element", "dtype", "depth", "rule_a", "rule_b"),
    [
        ("f16", torch.float16, 16, half_a, half_b),
        ("bf16", torch.bfloat16, 16, half_a, half_b),
        ("tf32", torch.float32, 8, tf32_a, tf32_b),
    ],
)
def test_mma(element, dtype, depth, rule_a, rule_b):
    generator = torch.Generator().manual_seed(0)
    shapes = ((16, depth), (depth, 8), (16, 8))
    a, b, c = (torch.randint(-20, 20, shape, generator=generator).float() for shape in shapes)
    inputs = [fragments(a.to(dtype), rule_a), fragments(b.to(dtype), rule_b)]
    out = torch.full((32, 4), torch.nan)
    body = f"""
        mad.lo.u64 %a0, %t, 16, %p0; ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%a0];
        mad.lo.u64 %a0, %t, 8, %p1; ld.global.v2.b32 {{%r5, %r6}}, [%a0];
        mad.lo.u64 %a0, %t, 16, %p2; ld.global.v4.b32 {{%r7, %r8, %r9, %r10}}, [%a0];
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32
            {{%r7, %r8, %r9, %r10}}, {{%r1, %r2, %r3, %r4}}, {{%r5, %r6}}, {{%r7, %r8, %r9, %r10}};
        mad.lo.u64 %a0, %t, 16, %p3; st.global.v4.b32 [%a0], {{%r7, %r8, %r9, %r10}};"""
    counts = run(body, [*inputs, fragments(c, accumulator)], [out])
    assert torch.equal(out, fragments(a @ b + c, accumulator))
    assert (counts.mma_instructions, counts.mma_flops) == (1, 2 * 16 * 8 * depth)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix(count, transposed):
    """Threads 8i to 8i+7 address the rows of matrix i, and each four threads receive one row."""
    rows = torch.arange(256, dtype=torch.int16).reshape(32, 8)
    chosen = torch.randperm(32, generator=torch.Generator().manual_seed(0)).int()
    out = torch.zeros(32, count, 2, dtype=torch.int16)
    registers = ", ".join(f"%r{10 + i}" for i in range(count))
    stores = "".join(f"st.global.b32 [%a0+{4 * i}], %r{10 + i};" for i in range(count))
    body = f"""
        mad.lo.u64 %a0, %t, 16, %p0; ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%a0];
        mad.lo.u64 %a0, %t, 16, %s; st.shared.v4.b32 [%a0], {{%r1, %r2, %r3, %r4}}; bar.sync 0;
        mad.lo.u64 %a0, %t, 4, %p1; ld.global.u32 %r5, [%a0]; mad.wide.u32 %a0, %r5, 16, %s;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16
            {{{registers}}}, [%a0];
        mad.lo.u64 %a0, %t, {4 * count}, %p2; {stores}"""
    run(body, [rows, chosen], [out], shared=512)
    for i in range(count):
        matrix = rows[chosen[8 * i : 8 * i + 8]]
        matrix = matrix.T if transposed else matrix
        expected = fragments(matrix, lambda group, member, half: (group, 2 * member + half))
        assert torch.equal(out[:, i], expected)
