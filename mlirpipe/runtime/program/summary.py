"""The account of which ops were compiled, and why the others were not."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlirpipe.sizes import Size, Symbolic, value_of


@dataclass(frozen=True)
class OpRecord:
    """One op of the model, as the user wrote it."""

    op: str
    scope: str
    source: str | None
    """`file:line` in the user's code."""
    flops: Size | None
    """None when unknown."""
    elements: Size
    """Of the largest tensor that it reads or writes. If `flops` is None this stands in for them,
    so for a matmul or the like it is an upper estimate of its flops."""
    reason: str | None = None
    """Why it falls back; None when it is delegated."""

    def __str__(self) -> str:
        place = f"{self.op} in {self.scope or 'the model itself'}"
        return place + (f" at {self.source}" if self.source else "") + f": {self.reason}"


@dataclass
class Row:
    """Totals for one operator or scope. Flops leave out the ops whose count is unknown."""

    delegated: int = 0
    non_delegated: int = 0
    delegated_flops: Size = 0
    non_delegated_flops: Size = 0


@dataclass(frozen=True)
class Summary:
    """What mlirpipe compiled (delegated) and what PyTorch runs (fell back)."""

    num_delegated_subgraphs: int
    records: tuple[OpRecord, ...]
    library_calls: tuple[tuple[str, Size | None], ...] = ()
    """The scope and flops of each delegated matmul that is left to cuBLAS."""
    example_sizes: tuple[int, ...] = ()
    """Where flops hold symbols, the values for which shares and the printed table are given."""
    left_out: tuple[str, ...] = ()
    """If Dynamo made this graph from only a part of a call: where it went on in eager, and why."""

    def at(self, sizes: Sequence[int]) -> "Summary":
        """With the flops of a call in which the symbols have these values."""
        records = (
            replace(r, flops=value_of(r.flops, sizes), elements=value_of(r.elements, sizes))
            for r in self.records
        )
        calls = ((scope, value_of(flops, sizes)) for scope, flops in self.library_calls)
        return replace(self, records=tuple(records), library_calls=tuple(calls), example_sizes=())

    @property
    def fallbacks(self) -> list[OpRecord]:
        return [record for record in self.records if record.reason is not None]

    @property
    def num_delegated_nodes(self) -> int:
        return len(self.records) - self.num_non_delegated_nodes

    @property
    def num_non_delegated_nodes(self) -> int:
        return len(self.fallbacks)

    @property
    def delegated_flop_share(self) -> float:
        """Unknown flops are estimated from above, as `OpRecord.elements` says."""
        if self.example_sizes:
            return self.at(self.example_sizes).delegated_flop_share
        fallbacks = self.fallbacks
        if not fallbacks:
            return 1.0
        delegated = sum(record.flops or 0 for record in self.records if record.reason is None)
        rest = sum(
            record.elements if record.flops is None else record.flops for record in fallbacks
        )
        return delegated / max(delegated + rest, 1)

    def by_operator(self) -> dict[str, Row]:
        return dict(sorted(self._rows(lambda record: record.op).items()))

    def by_scope(self, depth: int | None = None) -> dict[str, Row]:
        """In the model's order. With `depth`, only that many parts of each scope are kept."""
        return self._rows(lambda record: ".".join(record.scope.split(".")[:depth]))

    def to_dict(self) -> dict[str, Any]:
        """Flops that hold symbols are text."""
        return {
            "num_delegated_subgraphs": self.num_delegated_subgraphs,
            "num_delegated_nodes": self.num_delegated_nodes,
            "num_non_delegated_nodes": self.num_non_delegated_nodes,
            "delegated_flop_share": self.delegated_flop_share,
            "by_operator": {op: _plain(asdict(row)) for op, row in self.by_operator().items()},
            "by_scope": {scope: _plain(asdict(row)) for scope, row in self.by_scope().items()},
            "library_calls": [_plain({"scope": s, "flops": n}) for s, n in self.library_calls],
            "left_out": list(self.left_out),
            "fallbacks": [
                _plain(
                    {k: getattr(record, k) for k in ("op", "scope", "source", "reason", "flops")}
                )
                for record in self.fallbacks
            ],
        }

    def to_dataframe(self) -> Any:
        """`by_operator()` as a table. Needs pandas."""
        import pandas

        rows = [{"op": op, **asdict(row)} for op, row in self.by_operator().items()]
        return pandas.DataFrame(rows, columns=["op", *asdict(Row())])

    def __str__(self) -> str:
        if self.example_sizes:
            total = sum(record.flops or 0 for record in self.records)
            values = ", ".join(f"s{n} = {value}" for n, value in enumerate(self.example_sizes))
            first, *rest = str(self.at(self.example_sizes)).split("\n")
            sizes = f"Flops for any size: {total}. The other figures are for {values}."
            return "\n".join([first, sizes, *rest])
        estimated = "about " if any(record.flops is None for record in self.fallbacks) else ""
        # Rounded down, so that 100% means that no arithmetic is left to PyTorch.
        percent = int(self.delegated_flop_share * 1000) / 10
        subgraphs = self.num_delegated_subgraphs
        lines = [
            f"Delegated {self.num_delegated_nodes} of {len(self.records)} ops in {subgraphs} "
            f"subgraph{'s' * (subgraphs != 1)}: {estimated}{percent:g}% of the flops"
            + " of this graph, which is only a part of the call" * bool(self.left_out)
            + ".",
            *(f"Not counted: {each}" for each in self.left_out),
        ]
        return "\n".join(
            lines + self._library_line() + self._operator_table() + self._fallback_list()
        )

    def _library_line(self) -> list[str]:
        if not self.library_calls:
            return []
        count, scopes = len(self.library_calls), dict(self.library_calls)
        work = sum(flops or 0 for _, flops in self.library_calls) / 1e6
        names = ", ".join(scope or "the model itself" for scope in scopes)
        return [
            f"Left to cuBLAS: {count} matmul{'s' * (count != 1)} ({work:,.1f} MFLOP) in {names}."
        ]

    def _operator_table(self) -> list[str]:
        rows = self.by_operator()
        if not rows:
            return []
        cells = [("operator", "delegated", "fell back", "MFLOP")]
        for op, row in rows.items():
            unknown = any(record.op == op and record.flops is None for record in self.fallbacks)
            flops = (
                "?" if unknown else f"{(row.delegated_flops + row.non_delegated_flops) / 1e6:,.1f}"
            )
            cells.append((op, str(row.delegated), str(row.non_delegated), flops))
        width = max(len(op) for op, *_ in cells)
        return [
            "",
            *(f"  {op:{width}} {yes:>10} {no:>10} {work:>12}" for op, yes, no, work in cells),
        ]

    def _fallback_list(self) -> list[str]:
        """Layers repeat, so the ops of one source line are listed once."""
        counts = Counter((record.op, record.source, record.reason) for record in self.fallbacks)
        lines = []
        for record in self.fallbacks:
            if count := counts.pop((record.op, record.source, record.reason), 0):
                lines.append(f"  {record}" + (f" (and {count - 1} more)" if count > 1 else ""))
        return ["", "Run by PyTorch:", *lines] if lines else []

    def _rows(self, key: Callable[[OpRecord], str]) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for record in self.records:
            row = rows.setdefault(key(record), Row())
            if record.reason is None:
                row.delegated += 1
                row.delegated_flops += record.flops or 0
            else:
                row.non_delegated += 1
                row.non_delegated_flops += record.flops or 0
        return rows


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: str(v) if isinstance(v, Symbolic) else v for name, v in fields.items()}
