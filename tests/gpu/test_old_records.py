"""A tuning database from when a GPU schedule was one op, such as `mlirpipe.map_matrix`."""

import json

import pytest
import torch
from emulated import check
from random_kernels import randn

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.compiler.records import key_of
from mlirpipe.records.database import Database, TuningRecord

SCRIPT = """module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    "mlirpipe.OP"(%root) {threads = 64} : (!transform.any_op) -> ()
    transform.yield
  }
}"""


@pytest.mark.parametrize(
    ("op", "model"),
    [
        ("map_matrix", torch.mm),
        ("map_rows", lambda a, b: (a + b).softmax(1)),
        ("map_elements", torch.add),
    ],
)
def test_a_record_of_a_removed_op_opens_whole_and_is_skipped(op, model, tmp_path, capsys):
    args, old, merged = tuple(randn(2, 40, 40)), tmp_path / "old.db", tmp_path / "merged.db"
    kernel = mlirpipe.compile(model, args, target="sm_80").kernels[0]
    key, script = key_of(kernel._use.source, kernel._builder), SCRIPT.replace("OP", op)
    record = TuningRecord(key, "0", kernel.name, {"threads": 64}, script, 1e-6, 2e-6, False, 1.0)
    Database(old).adopt([record])

    assert main(["records", "merge", str(old), "--database", str(merged)]) == 0
    assert Database(merged).records() == [record]
    capsys.readouterr()
    assert main(["records", "list", "--database", str(merged), "--json"]) == 0
    (listed,) = json.loads(capsys.readouterr().out)
    assert listed["script"] == script

    with pytest.warns(UserWarning, match="no longer applies, so it is skipped"):
        compiled, _ = check(model, *args, database=merged)
    assert compiled.kernels[0].schedule == kernel.schedule
