import subprocess
import sys

import pytest
import torch
from ptx_programs import ptx, run, words

from mlirpipe.runtime.gpu.emulator import Fault
from mlirpipe.runtime.gpu.emulator.ptx import parse

OWN_WORD = "mad.lo.u64 %a0, %t, 4, %p0; mad.lo.u64 %a1, %t, 4, %s;"
NEIGHBOUR = "xor.b64 %a2, %t, 1; mad.lo.u64 %a2, %a2, 4, %s;"


def test_threads_that_part_in_a_loop_meet_again_at_the_barrier():
    out = words(70)
    body = f"""{OWN_WORD} {NEIGHBOUR} mov.u32 %r1, 0; mov.u32 %r2, 0;
        again: add.u32 %r1, %r1, %r2; add.u32 %r2, %r2, 1; setp.le.u32 %q0, %r2, %r0;
        @%q0 bra again;
        st.shared.u32 [%a1], %r1; bar.sync 0; ld.shared.u32 %r3, [%a2]; st.global.u32 [%a0], %r3;"""
    counts = run(body, [], [out], threads=70, shared=280)
    assert out.tolist() == [sum(range((thread ^ 1) + 1)) for thread in range(70)]
    assert counts.barriers == 1


FAULTS = {
    "out of bounds: 4 bytes at offset 128 of argument 0": "st.global.u32 [%a0+4], %r0;",
    "out of bounds: 4 bytes at offset -4 of argument 0": "st.global.u32 [%a0+-4], %r0;",
    "out of bounds: 4 bytes at offset 128 of shared": "st.shared.u32 [%a1+4], %r0;",
    "misaligned": "ld.global.v2.u32 {%r1, %r2}, [%p0+4];",
    "uninitialised": "ld.shared.u32 %r1, [%a1];",
    "race on shared memory at offset 0 ": "st.shared.u32 [%s], %r0;",
    "race on shared memory at offset 4 ": "st.shared.u32 [%a1], %r0; ld.shared.u32 %r1, [%a2];",
    "race on shared memory .* and thread 1, with no barrier": """st.shared.u32 [%a1], %r0;
        bar.sync 0; ld.shared.u32 %r1, [%a2]; st.shared.u32 [%a1], %r1;""",
    "race on shared memory .* and warp 0": """st.shared.u32 [%a1], %r0; bar.sync 0;
        ld.shared.u32 %r1, [%s+124]; setp.eq.u32 %q0, %r0, 31; @%q0 st.shared.u32 [%a1], %r1;""",
    "race on argument 0": "st.global.u32 [%p0], %r0;",
    "an atomic update": "red.global.add.u32 [%p0], 1; ld.global.u32 %r1, [%p0];",
    "divergent barrier": "setp.lt.u32 %q0, %r0, 5; @%q0 bra end; bar.sync 0; end:",
    "divergent warp": """setp.lt.u32 %q0, %r0, 5; @%q0 bra end;
        shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1; end:""",
    "does not know this instruction, at `brev": "brev.b32 %r1, %r0;",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_kernel_and_scope(message):
    with pytest.raises(Fault, match=f"kernel hand_written in encoder.layer.3: .*{message}"):
        run(f"{OWN_WORD} {NEIGHBOUR} {FAULTS[message]}", [], [words(32)], shared=128)


def test_only_the_bytes_that_a_widened_load_uses_must_be_in_bounds():
    def load(mask):
        body = f""".pragma "used_bytes_mask {mask}"; ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%p0];
            st.global.u32 [%p1], %r3;"""
        run(body, [torch.tensor([4, 5, 6], dtype=torch.int32)], [result := words(1)], threads=1)
        return result.item()

    assert load("0xfff") == 6
    with pytest.raises(Fault, match="out of bounds: 8 bytes at offset 8"):
        load("0xff0f")


def test_a_barrier_does_not_order_two_blocks():
    body = f"""{OWN_WORD} setp.eq.u64 %q0, %b, 0;
        @%q0 st.global.u32 [%a0], %r0; bar.sync 0; ld.global.u32 %r1, [%a0];"""
    run(body, [], [words(32)], blocks=1)
    with pytest.raises(Fault, match=r"race on argument 0 .* of block 0"):
        run(body, [], [words(32)], blocks=2)


def test_a_race_in_only_one_of_many_blocks_is_found():
    body = f"""{OWN_WORD} st.shared.u32 [%a1], %r0; bar.sync 0;
        setp.eq.u64 %q0, %b, 5; selp.b64 %a2, %s, %a1, %q0; st.shared.u32 [%a2], %r0;"""
    run(body, [], [words(1)], blocks=5, shared=128)
    with pytest.raises(Fault, match="race on shared"):
        run(body, [], [words(1)], blocks=7, shared=128)


def test_inputs_are_read_only():
    with pytest.raises(Fault, match="writes the read-only argument 0"):
        # With no result at all, it would be an update of its first operand.
        run(f"{OWN_WORD} st.global.u32 [%a0], %r0;", [words(32)], [words(1)])


@pytest.mark.parametrize(
    ("between", "message"),
    [
        ("cp.async.commit_group; cp.async.wait_group 0; bar.sync 0;", None),
        ("cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;", None),
        ("cp.async.commit_group; cp.async.wait_group 1; bar.sync 0;", "unfinished cp.async"),
        ("cp.async.wait_group 0; bar.sync 0;", "unfinished cp.async"),
        ("cp.async.commit_group; bar.sync 0; cp.async.wait_group 0;", "race on shared"),
    ],
)
def test_an_asynchronous_copy_needs_a_wait_and_then_a_barrier(between, message):
    source, out = torch.arange(1, 21, dtype=torch.int32), words(32)
    body = f"""{OWN_WORD} {NEIGHBOUR} setp.lt.u32 %q0, %r0, 20; selp.u32 %r1, 4, 0, %q0;
        cp.async.ca.shared.global [%a1], [%a0], 4, %r1; {between}
        ld.shared.u32 %r2, [%a2]; mad.lo.u64 %a3, %t, 4, %p1; st.global.u32 [%a3], %r2;"""
    if message:
        with pytest.raises(Fault, match=message):
            run(body, [source], [out], shared=128)
        return
    run(body, [source], [out], shared=128)
    assert out.tolist() == [(thread ^ 1) + 1 if thread < 20 else 0 for thread in range(32)]


def test_atomics_give_each_thread_its_own_ticket():
    counter, tickets = torch.zeros(1, dtype=torch.int32), words(96)
    body = """atom.global.add.u32 %r1, [%p0], 1;
        mad.wide.u32 %a0, %r1, 4, %p1; st.global.u32 [%a0], %r1;"""
    run(body, [], [counter, tickets], blocks=3)
    assert counter.item() == 96
    assert tickets.tolist() == list(range(96))


@pytest.mark.parametrize(
    ("mode", "control", "source"),
    [
        ("bfly", 31, lambda lane: lane ^ 3),
        ("down", 31, lambda lane: lane + 3 if lane < 29 else lane),
        ("up", 0, lambda lane: lane - 3 if lane >= 3 else lane),
        ("idx", 0x181F, lambda lane: lane // 8 * 8 + 3),
    ],
)
def test_shuffles(mode, control, source):
    out = words(64)
    body = f"{OWN_WORD} shfl.sync.{mode}.b32 %r1, %r0, 3, {control}, -1; st.global.u32 [%a0], %r1;"
    run(body, [], [out], threads=64)
    assert out.tolist() == [thread // 32 * 32 + source(thread % 32) for thread in range(64)]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("div.s32 %r1, -7, 2", -3),
        ("rem.s32 %r1, -7, 2", -1),
        ("mul.hi.s32 %r1, -65536, 65537", -2),
        ("shr.s32 %r1, -8, 40", -1),
        ("shl.b32 %r1, 1, 32", 0),
        ("bfe.s32 %r1, 0xF00, 8, 4", -1),
        ("bfi.b32 %r1, 5, 0xFFF, 4, 4", 0xF5F),
        ("prmt.b32 %r1, 0x03020180, 0x07060504, 0x7048", 0x078004FF),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 1", 3),
        ("clz.b32 %r1, 0x100", 23),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000", 2**31 - 1),
        ("cvt.rni.s32.f32 %r1, 0f40200000", 2),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000),
        ("fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000),
        ("fma.rm.f32 %r1, 0f3F800000, 0f3F800000, 0fB0000000", 0x3F7FFFFF),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("min.f32 %r1, 0f00000000, 0f80000000", -(2**31)),
    ],
)
def test_instructions_at_their_edges(instruction, expected):
    out = words(1)
    run(f"{instruction}; st.global.b32 [%p0], %r1;", [], [out], threads=1)
    assert out.item() == expected


@pytest.mark.parametrize(("stride", "offset", "sectors"), [(4, 0, 4), (4, 4, 5), (32, 0, 32)])
def test_sectors_are_counted_against_the_minimum(stride, offset, sectors):
    body = f"mad.lo.u64 %a0, %t, {stride}, %p0; ld.global.u32 %r1, [%a0+{offset}];"
    counts = run(body, [words(256)], [], blocks=3)
    assert (counts.sectors, counts.minimum_sectors) == (3 * sectors, 3 * 4)
    assert counts.footprint_sectors == sectors


@pytest.mark.parametrize(
    ("store", "stride", "conflicts"),
    [
        ("u32 [%a0], %r0", 4, 0),
        ("u32 [%a0], %r0", 8, 1),
        ("u32 [%a0], %r0", 128, 31),
        ("u32 [%a0], %r0", 132, 0),
        ("v4.u32 [%a0], {%r0, %r0, %r0, %r0}", 16, 0),
        ("v4.u32 [%a0], {%r0, %r0, %r0, %r0}", 128, 28),
    ],
)
def test_bank_conflicts_are_counted(store, stride, conflicts):
    body = f"mad.lo.u64 %a0, %t, {stride}, %s; st.shared.{store};"
    assert run(body, [], [], blocks=2, shared=8192).bank_conflicts == 2 * conflicts


def test_the_emulator_imports_no_mlir():
    script = "import sys, mlirpipe.runtime.gpu.emulator; sys.exit('torch_mlir' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "line", [".unknown 1 2\n", ".maxntid 32;", "add.u32 %r1, %r1 %r2;", "@q ret;"]
)
def test_the_parser_skips_nothing_that_it_does_not_understand(line):
    with pytest.raises(Fault, match="cannot parse"):
        parse(ptx(f"{line} mov.u32 %r1, 1;", 1).decode())


def test_the_instruction_after_a_debug_line_is_kept():
    plain, located = (parse(ptx(f"{a} trap;", 1).decode()) for a in ("", "\n.loc 1 2 3\n"))
    assert len(located.functions["k"].instructions) == len(plain.functions["k"].instructions)
