"""`mlirpipe records`."""

import argparse
import dataclasses
from typing import Any

from rich.text import Text

from mlirpipe.api.autotune import subject_of
from mlirpipe.cli import options
from mlirpipe.cli.terminal import print_json
from mlirpipe.cli.tune import model_and_inputs
from mlirpipe.compiler.targets import resolve
from mlirpipe.compiler.variants import Options
from mlirpipe.records.database import OK, Database, Trial, TuningRecord
from mlirpipe.records.decisions import Choices
from mlirpipe.records.ranges import split_key
from mlirpipe.tuning.display import duration, new_table, rendered


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    listing = actions.add_parser("list", help="show the records")
    listing.add_argument("--failures", action="store_true", help="show the failed trials instead")
    listing.set_defaults(act=_list)

    exporting = actions.add_parser("export", help="copy a model's records to a small database")
    options.add_model_options(exporting)
    options.add_eager_option(exporting)
    exporting.add_argument("-o", "--output", metavar="FILE", required=True)
    exporting.set_defaults(act=_export)

    merging = actions.add_parser("merge", help="take in the records and trials of other databases")
    merging.add_argument("sources", metavar="FILE", nargs="+")
    merging.set_defaults(act=_merge)

    for action in (listing, merging):
        action.add_argument("--target", default="auto", help="only this target's")
        action.add_argument("--json", action="store_true", help="print the result as JSON")
    for action in (listing, exporting, merging):
        action.add_argument("--database", metavar="FILE", help="the tuning database to use")


def run(arguments: argparse.Namespace) -> int:
    database = Database(arguments.database)
    if arguments.database is None:
        database.create()
    wanted = {} if arguments.target == "auto" else {"target": resolve(arguments.target).name}
    facts, text = arguments.act(arguments, database, wanted)
    if arguments.json:
        print_json(facts)
    else:
        print(text)
    return 0


def _list(
    arguments: argparse.Namespace, database: Database, wanted: dict[str, Any]
) -> tuple[Any, str]:
    if arguments.failures:
        failed = [trial for trial in database.trials(**wanted) if trial.outcome != OK]
        rows = [_failure_row(trial) for trial in failed]
        return rows, _table(rows) if rows else f"No failed trials in {database.path}."
    records = database.records(**wanted)
    facts = [dataclasses.asdict(record) | {"key": record.key._asdict()} for record in records]
    rows = [_record_row(record) for record in records]
    return facts, _table(rows) if rows else f"No records in {database.path}."


def _export(
    arguments: argparse.Namespace, database: Database, wanted: dict[str, Any]
) -> tuple[Any, str]:
    records = database.records(**wanted)
    settings = Options(
        arguments.target,
        exact=arguments.exact,
        quantize=options.quantize_of(arguments),
        eager=arguments.eager,
    )
    subject, _ = subject_of(*model_and_inputs(arguments), settings)
    keys = {*subject.as_recorded(database.path).kernels, *(p.key.kernel for p in subject.parts)}
    own = [record for record in records if split_key(record.key.kernel)[0] in keys]
    written = Database(arguments.output).merge(own)
    facts = {"output": arguments.output, "records": written}
    return facts, f"Wrote {written} records to {arguments.output}."


def _merge(
    arguments: argparse.Namespace, database: Database, wanted: dict[str, Any]
) -> tuple[Any, str]:
    # All are read first, so that a bad one changes nothing.
    sources = [Database(path) for path in arguments.sources]
    records = [record for source in sources for record in source.records(**wanted)]
    trials = [trial for source in sources for trial in source.trials(**wanted)]
    taken = database.merge(records, trials)
    facts = {"database": str(database.path), "records": taken, "trials": len(trials)}
    return (
        facts,
        f"Took {taken} of {len(records)} records, and {len(trials)} trials, into {database.path}.",
    )


def _record_row(record: TuningRecord) -> dict[str, Any]:
    return {
        "kernel": " ".join([record.key.kernel[:8], record.name, *record.key.kernel.split()[1:]]),
        "target": record.key.target,
        "hardware": record.key.hardware,
        "threads": record.key.threads or "-",
        "default": duration(record.default_seconds),
        "tuned": duration(record.seconds),
        "choices": _spelled(record.choices) or "default",
    }


def _failure_row(trial: Trial) -> dict[str, Any]:
    return {
        "kernel": trial.key.kernel[:8],
        "target": trial.key.target,
        "choices": _spelled(trial.choices),
        "outcome": trial.outcome,
        "reason": trial.reason,
    }


def _spelled(choices: Choices) -> str:
    return " ".join(f"{name}={value}" for name, value in choices.items())


def _table(rows: list[dict[str, Any]]) -> str:
    table = new_table()
    for heading in rows[0]:
        table.add_column(heading.capitalize())
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row.values()))
    return rendered(table)
