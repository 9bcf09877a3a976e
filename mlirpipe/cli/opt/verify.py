"""`--verify-diagnostics`: holds diagnostics against the `expected-*` comments of the input."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mlirpipe.cli.opt.source import Source
from mlirpipe.mlir.diagnostics import Diagnostic
from mlirpipe.mlir.locations import Origin

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|note|remark|warning)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-][0-9]+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)
_POSIX_CLASSES = {
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:alnum:]": "a-zA-Z0-9",
    "[:space:]": r"\s",
}


@dataclass
class _Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    comment: Origin
    line: int | None
    """Where the diagnostic must be; None for one with no location."""
    met: bool = False


class Verifier:
    """Call it with each diagnostic, then ask `finish`."""

    def __init__(
        self, source: Source, report: Callable[[Diagnostic], None], only_expected: bool
    ) -> None:
        self._name, self._report, self._only_expected = source.name, report, only_expected
        self._passed = True
        self._expected: list[_Expectation] = []
        if isinstance(source.content, str):
            self._read(source.content.split("\n"))

    def __call__(self, diagnostic: Diagnostic) -> None:
        for each in (diagnostic, *diagnostic.notes):
            self._match(each)

    def finish(self) -> bool:
        """Whether the diagnostics were exactly those expected."""
        for each in self._expected:
            if not each.met:
                self._fail(each.comment, f'expected {each.severity} "{each.text}" was not produced')
        return self._passed

    def _read(self, lines: list[str]) -> None:
        matches = {number: _EXPECTATION.search(line) for number, line in enumerate(lines, 1)}
        for number, match in matches.items():
            if match is None:
                continue
            comment = Origin(file=self._name, line=number, column=match.start() + 1)
            try:
                pattern = _compile(match["text"], bool(match["regex"]))
            except re.error as error:
                self._fail(comment, f"invalid regex: {error}")
                continue
            line: int | None = number
            if match["where"] in ("above", "below"):
                step = -1 if match["where"] == "above" else 1
                while matches.get(number):
                    number += step
                line = number
            elif match["where"]:
                line = None if match["where"] == "unknown" else number + int(match["where"])
            expectation = _Expectation(match["severity"], match["text"], pattern, comment, line)
            self._expected.append(expectation)

    def _match(self, diagnostic: Diagnostic) -> None:
        origin = diagnostic.origin
        line = origin.line if origin.file else None
        candidates = [
            each
            for each in self._expected
            if origin.file in (None, self._name)
            and each.line == line
            and each.pattern.search(diagnostic.message)
        ]
        exact = [each for each in candidates if each.severity == diagnostic.severity]
        if exact:
            next((each for each in exact if not each.met), exact[0]).met = True
        elif self._only_expected:
            return
        elif candidates:
            wanted = candidates[-1].severity
            message = f"'{diagnostic.severity}' diagnostic emitted when expecting a '{wanted}'"
            self._fail(candidates[-1].comment, message)
        else:
            self._fail(origin, f"unexpected {diagnostic.severity}: {diagnostic.message}")

    def _fail(self, origin: Origin, message: str) -> None:
        self._passed = False
        self._report(Diagnostic("error", message, origin))


def _compile(text: str, has_regexes: bool) -> re.Pattern[str]:
    """With `-re`, the parts of `text` between double braces are regular expressions."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regexes else [text]
    if has_regexes and "{{" in parts[-1]:
        raise re.error("found start of regex with no end '}}'")
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (f"(?:{_without_posix_classes(part)})" for part in parts[1::2])
    return re.compile("".join(parts), re.DOTALL)


def _without_posix_classes(regex: str) -> str:
    return re.sub(r"\[:\w+:\]", lambda name: _POSIX_CLASSES.get(name[0], name[0]), regex)
