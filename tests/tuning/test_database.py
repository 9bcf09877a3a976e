"""The tuning database: its format, and what it survives."""

import dataclasses
import multiprocessing
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mlirpipe.errors import InputError
from mlirpipe.records.database import VERSION, Database, Key, Trial, TuningRecord
from mlirpipe.records.decisions import Decision

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.db"

KEY = Key("5d1c", "cpu", "Some CPU (znver3)", 2, "mlirpipe-cpu-schedule")
RECORD = TuningRecord(
    KEY, "r1", "matmul_0", {"rows": 6, "order": "it's é"}, "module {}", 1e-3, 2e-3, True, 1.7e9
)
TRIALS = [
    Trial(KEY, "r1", (Decision("rows", (4, 6), 6),), {"knob rows": 2.5}, "ok", "", 1e-3, 2e-3),
    Trial(KEY, "r1", (Decision("rows", (4, 6), 4),), {"knob rows": 2.0}, "crashed", "Aborted"),
]


def numbered(number, padding=0):
    decisions = (Decision("number", (number,), number),)
    return dataclasses.replace(TRIALS[1], decisions=decisions, reason="x" * padding)


def in_a_process(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def test_a_file_of_version_1_is_read_and_added_to(database):
    store = Database(shutil.copy(VERSION_1, database))
    assert (store.records(), store.trials()) == ([RECORD], TRIALS)
    assert database.read_bytes() == VERSION_1.read_bytes(), "reading changes nothing"
    store.add_trials([numbered(1)])
    assert store.trials() == [*TRIALS, numbered(1)]
    assert store.trials(last=1) == [numbered(1)]
    assert store.records(hardware="' OR 1 --") == []


def test_an_empty_file_or_a_new_folder_will_do(tmp_path):
    (tmp_path / "empty").touch()
    assert Database(tmp_path / "empty").records() == []
    for path in (tmp_path / "empty", tmp_path / "new" / "folder" / "tuning.db"):
        Database(path).adopt([RECORD])
        assert Database(path).records() == [RECORD]


def text_file(path):
    path.write_text("my notes\n")


def another_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE records (name)")


def newer_version(path):
    with closing(sqlite3.connect(shutil.copy(VERSION_1, path))) as connection:
        connection.execute(f"PRAGMA user_version = {VERSION + 1}")


def cut_short(path):
    path.write_bytes(VERSION_1.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (text_file, "not a tuning database"),
        (another_database, "not a tuning database"),
        (newer_version, "upgrade mlirpipe"),
        (cut_short, "malformed"),
    ],
)
def test_any_other_file_is_refused_and_left_untouched(make, cause, database):
    make(database)
    contents, store = database.read_bytes(), Database(database)
    for use in (store.create, store.records, lambda: store.adopt([RECORD])):
        with pytest.raises(InputError, match=cause):
            use()
    assert database.read_bytes() == contents
    assert list(database.parent.iterdir()) == [database]


def test_a_damaged_row_is_reported(database):
    with closing(sqlite3.connect(shutil.copy(VERSION_1, database))) as connection:
        connection.executescript("UPDATE records SET choices = '{'")
    with pytest.raises(InputError, match="damaged"):
        Database(database).records()


def test_a_kill_in_the_middle_of_a_write_loses_only_that_write(database):
    def trials_and_then_death():
        # More than SQLite's cache holds, so that the file itself is half written.
        yield from (numbered(number, padding=100_000) for number in range(60))
        os.kill(os.getpid(), signal.SIGKILL)

    store = Database(shutil.copy(VERSION_1, database))
    writer = in_a_process(store.add_trials, trials_and_then_death())
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert database.stat().st_size > VERSION_1.stat().st_size
    assert (store.records(), store.trials()) == ([RECORD], TRIALS)
    store.add_trials([numbered(1)])
    assert len(store.trials()) == 3


def test_processes_share_a_file_that_none_has_made_yet(database):
    def write(first):
        for number in range(first, first + 15):
            Database(database).add_trials([numbered(number)])
            Database(database).records()

    writers = [in_a_process(write, first) for first in range(0, 60, 15)]
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 4
    assert sorted(t.choices["number"] for t in Database(database).trials()) == list(range(60))


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        ({"seconds": 0.5e-3}, True),
        ({"seconds": 1.5e-3, "adopted": 2e9}, False),
        ({"seconds": 1.5e-3, "adopted": 2e9, "revision": "r2"}, True),
        ({"seconds": 1e-9, "adopted": 2e9, "revision": "r2", "measured": False}, False),
    ],
    ids=["faster", "slower", "of a newer schedule", "an estimate"],
)
def test_merging_keeps_the_better_record(change, is_taken, database):
    store, other = Database(database), dataclasses.replace(RECORD, **change)
    store.adopt([RECORD])
    assert store.merge([other], TRIALS) == is_taken
    assert store.merge([other], TRIALS) == 0
    assert (store.records(), store.trials()) == ([other if is_taken else RECORD], TRIALS)
