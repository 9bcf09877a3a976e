"""The tuning database: every trial that was made, and the records that were adopted."""

import dataclasses
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlirpipe.errors import InputError
from mlirpipe.records.decisions import Choices, Decision
from mlirpipe.records.folder import NOWHERE, cache_folder
from mlirpipe.runtime import forks

DatabasePath = str | os.PathLike[str] | None

VERSION = 1
OK = "ok"
_APPLICATION_ID = b"mlpt"
_BUSY_SECONDS = 30
_ELSEWHERE = "name another with database= (--database), or set MLIRPIPE_CACHE_DIR"
_KEY = "kernel, target, hardware, threads, schedule"
_KEY_COLUMNS = """kernel TEXT NOT NULL, target TEXT NOT NULL, hardware TEXT NOT NULL,
    threads INTEGER NOT NULL, schedule TEXT NOT NULL, revision TEXT NOT NULL"""
_TABLES = (
    f"""CREATE TABLE trials ({_KEY_COLUMNS}, decisions TEXT NOT NULL, features TEXT NOT NULL,
    outcome TEXT NOT NULL, reason TEXT NOT NULL, seconds REAL, default_seconds REAL,
    PRIMARY KEY ({_KEY}, revision, decisions))""",
    f"""CREATE TABLE records ({_KEY_COLUMNS}, name TEXT NOT NULL, choices TEXT NOT NULL,
    script TEXT NOT NULL, seconds REAL NOT NULL, default_seconds REAL NOT NULL,
    measured INTEGER NOT NULL, adopted REAL NOT NULL, PRIMARY KEY ({_KEY}))""",
)
_NUMBER_COLUMNS: dict[str, Any] = {
    "threads": int,
    "seconds": float | None,
    "default_seconds": float | None,
    "measured": int,
    "adopted": float,
}


class Key(NamedTuple):
    """All that a timing depends on, under which trials and records are stored."""

    kernel: str
    """A hash of its structure."""
    target: str
    hardware: str
    threads: int
    """0 on a GPU."""
    schedule: str
    """The stages of the pipeline that schedule it."""


@dataclass(frozen=True)
class Trial:
    key: Key
    revision: str
    """Changes when the schedule does, which makes older trials fit only to learn from."""
    decisions: tuple[Decision, ...]
    features: Mapping[str, float]
    outcome: str = OK
    reason: str = ""
    seconds: float | None = None
    default_seconds: float | None = None
    """The time of the default schedule, which was timed in turns with this one."""

    @property
    def choices(self) -> Choices:
        return {decision.name: decision.selected for decision in self.decisions}

    @property
    def ratio(self) -> float:
        """Its time as a multiple of the default's. One that failed never finishes."""
        if self.seconds is None or not self.default_seconds:
            return float("inf")
        return self.seconds / self.default_seconds


@dataclass(frozen=True)
class TuningRecord:
    """The schedule that `compile` uses for a kernel. With no choices, the default was best."""

    key: Key
    revision: str
    name: str
    choices: Choices
    script: str
    """The transform IR that the choices gave."""
    seconds: float
    default_seconds: float
    measured: bool
    adopted: float
    """When, in seconds since 1970."""

    def improves_on(self, other: "TuningRecord") -> bool:
        """Whether to keep this one rather than `other` when two databases are merged."""
        if self.measured != other.measured:
            return self.measured
        if self.revision != other.revision:
            return self.adopted > other.adopted
        return self.seconds * other.default_seconds < other.seconds * self.default_seconds


class Database:
    """Each method is one transaction, so any number of processes may share the file."""

    def __init__(self, path: DatabasePath = None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise InputError(f"database must be a path, not {type(path).__name__}")
        self._is_default = path is None
        self.path = cache_folder() / "tuning.db" if path is None else Path(os.path.expanduser(path))

    def create(self) -> "Database":
        """Make the file unless it exists, and be sure that it can be written."""
        with self._writing() as connection:
            connection.execute(f"PRAGMA user_version = {VERSION}")
        return self

    def add_trials(self, trials: Iterable[Trial]) -> None:
        with self._writing() as connection:
            for trial in trials:
                _insert(connection, "trials", trial)

    def adopt(self, records: Iterable[TuningRecord]) -> None:
        with self._writing() as connection:
            for record in records:
                _insert(connection, "records", record)

    def merge(self, records: Iterable[TuningRecord], trials: Iterable[Trial] = ()) -> int:
        """Keep the better of two records for one key. Returns how many of `records` were taken."""
        with self._writing() as connection:
            kept = {r.key: r for r in map(_record, connection.execute("SELECT * FROM records"))}
            taken = {}
            for record in records:
                if record.key not in kept or record.improves_on(kept[record.key]):
                    kept[record.key] = taken[record.key] = record
                    _insert(connection, "records", record)
            for trial in trials:
                _insert(connection, "trials", trial)
        return len(taken)

    def records(self, **equal: object) -> list[TuningRecord]:
        """Those whose columns have the given values, oldest first."""
        with self._reading("records", equal) as rows:
            return [_record(row) for row in rows]

    def trials(self, last: int = -1, **equal: object) -> list[Trial]:
        with self._reading("trials", equal, last) as rows:
            return [_trial(row) for row in rows]

    @contextmanager
    def _reading(
        self, table: str, equal: Mapping[str, object], last: int = -1
    ) -> Iterator[Sequence[sqlite3.Row]]:
        conditions = "".join(f" AND {column} = ?" for column in equal)
        query = f"SELECT * FROM {table} WHERE 1{conditions} ORDER BY rowid DESC LIMIT ?"
        with self._connected("rw") as connection:
            is_new = not self._version(connection)
            rows = [] if is_new else connection.execute(query, [*equal.values(), last]).fetchall()
            yield rows[::-1]

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connected("rwc") as connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self._version(connection):
                connection.execute(f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)}")
                connection.execute(f"PRAGMA user_version = {VERSION}")
                for table in _TABLES:
                    connection.execute(table)
            yield connection
            connection.execute("COMMIT")

    @contextmanager
    def _connected(self, mode: str) -> Iterator[sqlite3.Connection]:
        if self.path.parent == NOWHERE:
            raise InputError(f"there is no cache folder for the tuning database: {_ELSEWHERE}")
        address = f"{self.path.absolute().as_uri()}?mode={mode}"
        try:
            # Closing any descriptor of a file drops the process's locks on it, SQLite's included.
            with forks.databases:
                if mode == "rwc":
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                if mode != "rwc" or self.path.exists():
                    self._refuse_other_files()
                opened = sqlite3.connect(address, _BUSY_SECONDS, isolation_level=None, uri=True)
                with closing(opened) as connection:
                    connection.row_factory = sqlite3.Row
                    yield connection
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", None) or error
            if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes the damage.
                cause = "its schema is damaged"
            if self._is_default and mode == "rwc":
                cause = f"{cause}; {_ELSEWHERE}"
            raise InputError(f"cannot use the tuning database '{self.path}': {cause}") from None

    def _refuse_other_files(self) -> None:
        # SQLite would finish another program's journal just by opening its file.
        with self.path.open("rb") as file:
            header = file.read(72)
        if header and not (header.startswith(b"SQLite") and header[68:] == _APPLICATION_ID):
            raise InputError(f"'{self.path}' is not a tuning database of mlirpipe")

    def _version(self, connection: sqlite3.Connection) -> int:
        """The database's format version, or 0 for an empty file. A newer one is refused."""
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise InputError(
                f"the tuning database '{self.path}' has version {version}, and this mlirpipe"
                f" reads up to {VERSION}: upgrade mlirpipe"
            )
        return version


def _insert(connection: sqlite3.Connection, table: str, item: Trial | TuningRecord) -> None:
    fields = dataclasses.asdict(item)
    row = fields.pop("key")._asdict() | {
        column: json.dumps(value) if isinstance(value, dict | tuple) else value
        for column, value in fields.items()
    }
    places = ", ".join("?" * len(row))
    statement = f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({places})"
    connection.execute(statement, list(row.values()))


def _fields(row: sqlite3.Row, **decoded: Any) -> dict[str, Any]:
    # SQLite has no checksums, and lets any column hold a value of any type.
    for column, value in dict(row).items():
        if not isinstance(value, _NUMBER_COLUMNS.get(column, str)):
            raise TypeError(column)
    fields = dict(row) | decoded
    fields["key"] = Key(*(fields.pop(column) for column in Key._fields))
    return fields


@contextmanager
def _decoding(table: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        raise sqlite3.DatabaseError(f"a row of its {table} is damaged") from error


@_decoding("trials")
def _trial(row: sqlite3.Row) -> Trial:
    decisions = tuple(
        Decision(each["name"], tuple(each["options"]), each["selected"])
        for each in json.loads(row["decisions"])
    )
    features = {name: float(value) for name, value in dict(json.loads(row["features"])).items()}
    return Trial(**_fields(row, decisions=decisions, features=features))


@_decoding("records")
def _record(row: sqlite3.Row) -> TuningRecord:
    choices = dict(json.loads(row["choices"]))
    times = {column: float(row[column]) for column in ("seconds", "default_seconds")}
    return TuningRecord(**_fields(row, choices=choices, measured=bool(row["measured"]), **times))
