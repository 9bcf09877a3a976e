"""mlirpipe-opt's command line, its input and its errors. What passes do is tested with lit."""

import codecs
import subprocess
import sys
from pathlib import Path

import pytest

from mlirpipe.cli.opt.source import MAX_NESTING

COMMAND = [sys.executable, "-m", "mlirpipe.cli.opt.main"]
VALID = 'func.func @"größe"(%x: f32) -> f32 {\n  // é\n  return %x : f32\n}\n'
BROKEN = "func.func @f() {\n  return %y : i32\n}\n"


def test_reads_stdin_and_starts_without_torch_or_sympy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--mlirpipe-count-flops"]
    done = subprocess.run(command, input=VALID, capture_output=True, encoding="utf-8", check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "mlirpipe.flops = 0" in done.stdout
    assert "torch_mlir.passmanager" in imported
    assert not imported & {"torch", "sympy"}


@pytest.mark.parametrize(
    ("flag", "unneeded"),
    [
        ("--canonicalize", {"numpy", "torch_mlir.dialects.torch", "torch_mlir.dialects.linalg"}),
        ("--pass-pipeline=builtin.module(mlirpipe-fuse)", {"torch_mlir.dialects.llvm"}),
        ("--nothing", {"numpy", "torch_mlir.dialects.linalg"}),
    ],
)
def test_starts_with_only_what_the_line_needs(flag, unneeded, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("import mlirpipe\n@mlirpipe.register_pass\ndef nothing(module): pass\n")
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], f"--load-pass-plugin={plugin}"]
    done = subprocess.run([*command, flag], input=VALID, capture_output=True, encoding="utf-8")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "func.func" in done.stdout and "mlirpipe.pipeline.runner" in imported
    assert not imported & {"llvmlite", *unneeded}


def test_a_crash_inside_mlir_is_an_error():
    # No bracket is involved, so only the parser's own recursion finds out.
    source = f"#map = affine_map<(d0) -> ({'- ' * 2_000_000}d0)>"
    done = subprocess.run([*COMMAND, "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 1
    assert "error: MLIR stopped with SIGSEGV" in done.stderr


def test_output_file_is_only_written_on_success(opt):
    assert opt(BROKEN, "-o", "out.mlir").status == 1
    assert opt(f"{VALID}// -----\n{BROKEN}", "-o=out.mlir", "-split-input-file").status == 1
    assert not Path("out.mlir").exists()
    assert opt(VALID, "-o", "out.mlir") == (0, b"", "")
    assert Path("out.mlir").read_bytes() == opt(VALID).out


def test_a_failure_does_not_destroy_the_input_that_it_would_overwrite(opt):
    assert opt(BROKEN, "-o", "in.mlir").status == 1
    assert Path("in.mlir").read_text() == BROKEN


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--canonicalise"], "argument '--canonicalise'; did you mean '--canonicalize'?"),
        (["-mlirpipe-count-flop"], "did you mean '--mlirpipe-count-flops'?"),
        (["--split-input"], "did you mean '--split-input-file'?"),
        (["--zzz"], "see --help and --list-passes"),
        (["--describe=mlirpipe-fus"], "no Python pass or transform op; did you mean"),
        (["-o"], "'--o' needs a value"),
        (["-o", "no/such/folder"], "cannot write the output file 'no/such/folder'"),
        (["--", "-b"], "expected one input file, but got 2: in.mlir, -b"),
        (["--emit=c"], "'--emit' takes llvm or asm or ptx, but got 'c'"),
        (["--emit=asm", "--emit-bytecode"], "'--emit' cannot be used with '--emit-bytecode'"),
        (["--verify-each=maybe"], "'--verify-each' takes bool, but got 'maybe'"),
        (["--mlir-elide-elementsattrs-if-larger=-1"], "takes a count, but got '-1'"),
        (["--mlir-print-ir-after=cze"], "cannot print around unknown pass 'cze'"),
        (["--canonicalize=max-iteration=1"], "did you mean 'max-iterations'?"),
        (["--cse", "-p", "builtin.module()"], "cannot be used with individual pass options"),
        (["-p", "cse"], "wrapped with the anchor operation type"),
        (["-p", "func.func(cse)"], "can't run 'func.func' pass manager on 'builtin.module' op"),
        (["-p", "builtin.module(affine-loop-tile)"], "did you intend to nest?"),
        (["--affine-loop-unroll"], "Nest it, as in 'func.func(the-pass)'"),
        (["--sparse-vectorization"], "'sparse-vectorization' gave no reason for failing"),
        (["--load-pass-plugin=none.py"], "cannot open the plugin 'none.py'"),
        (["--load-pass-plugin=no_such.module"], "is no file, entry point or module"),
        (["--run", "--emit=asm"], "'--run' cannot be used with '--emit'"),
        (["--load-pass-plugin=in.mlir"], "the plugin 'in.mlir' is not a Python file"),
    ],
)
def test_bad_command_line(opt, arguments, message):
    status, out, err = opt(VALID, *arguments)
    assert (status, out) == (1, b"")
    assert message in err
    assert "Traceback" not in err


def test_missing_input(capsys):
    from mlirpipe.cli.opt.driver import run

    assert run(["no-such.mlir"]) == 1
    assert "cannot open input file 'no-such.mlir': No such file" in capsys.readouterr().err


def test_plugin_that_fails_to_load_shows_its_traceback(opt):
    Path("faulty.py").write_text("import math\nmath.sqrt(-1)\n")
    status, _, err = opt(VALID, "--load-pass-plugin", "faulty.py")
    assert status == 1
    assert err.splitlines()[1].endswith('faulty.py", line 2, in <module>')
    assert "the plugin 'faulty.py' failed to load: ValueError" in err


def test_help_and_list_describe_a_plugins_passes(opt, plugin):
    for flag in ("--help", "--list-passes"):
        text = opt("", flag, plugin).out.decode()
        assert "- Set an attribute on the op." in text
        assert "the attribute's name (default: tag)" in text
    assert "  --one-shot-bufferize\n" in text
    assert opt("", "--version").out.startswith(b"mlirpipe-opt 0.")


def test_describe_gives_a_whole_docstring_and_the_options(opt):
    text = opt("", "--describe", "mlirpipe-apply-schedule").out.decode()
    assert "Give either `file` or `text`" in text
    assert "(default: __transform_main)" in text
    for name in ("split_k", "mlirpipe.split_k"):
        text = opt("", "--describe", name).out.decode()
        assert "`<stage>.chunks0`" in text
        assert "stage: str = 'result'" in text


def test_python_pass_that_leaves_invalid_ir_is_named(opt, plugin):
    status, _, err = opt(VALID, plugin, "--drop-terminators")
    assert status == 1
    assert err.startswith("in.mlir:1:1: error:")
    assert "(after pass 'drop-terminators')" in err
    assert opt(VALID, plugin, "--drop-terminators", "--verify-each=false").status == 0


def test_printing_around_python_passes(opt, plugin):
    changed = opt(VALID, plugin, "-tag", "-tag", "-mlir-print-ir-after=tag,cse", "-o", "out")
    assert changed.err.count("IR Dump After Tag") == 2
    flags = ["-mlir-print-ir-after-all", "-mlir-print-ir-after-change"]
    assert opt(VALID, plugin, "-tag", "-tag", *flags).err.count("IR Dump") == 1
    flags = ["-mlir-print-ir-after-all", "-mlir-print-ir-module-scope"]
    assert "//\nmodule {" in opt(VALID, plugin, "-tag-functions", *flags).err
    failed = opt(VALID, plugin, "-tag", "-divide-by-zero", "-mlir-print-ir-after-failure").err
    assert failed.count("IR Dump") == failed.count("Failed: divide-by-zero") == 1
    dumped = opt(VALID, plugin, "-cse", "-tag=sizes=1", "-dump-pass-pipeline")
    assert dumped.err == "builtin.module(cse,tag{sizes=1})\n"


def test_diagnostic_in_a_model_shows_its_source_line_and_scope(opt, plugin):
    Path("model.py").write_text("x = 1\ny = relu(x)\n")
    source = 'func.func private @f() attributes {error = "no"} loc("a.b"("relu"("model.py":2:5)))'
    assert opt(source, plugin, "--complain").err.splitlines() == [
        "model.py:2:5: error: no",
        "y = relu(x)",
        "    ^",
        "model.py:2:5: note: from relu in a.b",
    ]


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        (
            "expected-error {{other}}",
            'in.mlir:2:22: error: expected error "other" was not produced',
        ),
        ("", "in.mlir:2:10: error: unexpected error: use of undeclared"),
        ("expected-note {{use}}", "'error' diagnostic emitted when expecting a 'note'"),
        ("expected-error-re {{use {{(}}}}", "invalid regex"),
        ("expected-error-re {{use {{.*}}", "found start of regex with no end '}}'"),
    ],
)
def test_unmet_expectation(opt, comment, message):
    status, _, err = opt(BROKEN.replace("i32", f"i32 // {comment}"), "--verify-diagnostics")
    assert status == 1
    assert message in err


def test_expectation_with_no_location(opt):
    source = "// expected-error@unknown {{unable to schedule}}"
    assert opt(source, "--verify-diagnostics", "--affine-loop-unroll") == (0, b"", "")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_files_as_people_save_them(opt, newline, mark):
    expected = BROKEN.replace("i32", "i32 // expected-error {{undeclared}}")
    source = "// -----\n".join([VALID, expected, BROKEN])
    flags = ["--split-input-file", "--verify-diagnostics", "--mlir-print-debuginfo"]
    clean = opt(source, *flags, name="modèle 模型.mlir")
    saved = mark + source.replace("\n", newline).encode()
    assert opt(saved, *flags, name="modèle 模型.mlir") == clean
    assert clean.err.startswith("modèle 模型.mlir:11:10: error: unexpected")
    assert clean.err.count("error: unexpected") == 1


def test_caret_allows_for_wide_characters(opt):
    _, line, caret = opt('func.func @"größe"() { return %y : i32 }').err.splitlines()
    assert line[caret.index("^") :].startswith("%y")


def aliases(count, body):
    lines = [f"#a{n + 1} = {body.replace('@', f'#a{n}')}" for n in range(count)]
    return "\n".join(["#a0 = 1", *lines, f"module attributes {{a.b = #a{count}}} {{}}"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"\x7fELF\x02\x01\x00\x00", "neither UTF-8 text nor MLIR bytecode: line 1 has the byte"),
        (b"// fine\n// caf\xe9\n", "line 2 has the byte 0xe9"),
        (VALID.encode("utf-16"), "neither UTF-8 text"),
        ("module {" * 100_000, "in.mlir:1:4008: error: the input is nested more than 500 deep"),
        ("#a = " + "[" * 100_000, "nested more than 500 deep"),
        ("!t = " + "tuple<" * 100_000, "nested more than 500 deep"),
        (aliases(100_000, "[@]"), "in.mlir:502:10: error: the input is nested more than 500"),
        (aliases(60, "[@, @]"), "expands to more than 256 MiB"),
    ],
    ids=range(8),
)
def test_input_beyond_the_limits(opt, source, message):
    status, out, err = opt(source)
    assert (status, out) == (1, b"")
    assert message in err
    assert len(err) < 1000


def test_input_at_the_limit(opt):
    source = "module {" * MAX_NESTING + "}" * MAX_NESTING
    assert opt(source, "--canonicalize").out.count(b"module") == MAX_NESTING
    assert opt(f'module attributes {{a.b = "{"(" * 1000}"}} {{}} // {"[" * 1000}').status == 0


def test_truncated_input(opt):
    for whole in (VALID.encode().rstrip(), opt(VALID, "--emit-bytecode").out):
        for length in range(5, len(whole), 9):
            status, out, err = opt(whole[:length])
            assert (status, out) == (1, b"")
            assert "error: " in err
            assert "in.mlir" in err


def test_corrupt_bytecode(opt):
    corrupt = opt(VALID, "--emit-bytecode").out.replace(b"func\0", b"f\xffnc\0")
    assert opt(corrupt) == (1, b"", "in.mlir:0:0: error: the input is corrupt\n")
