"""The text of a pipeline, as `--pass-pipeline` spells it: `op(pass,pass{key=value key=a,b})`."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from mlirpipe.errors import InputError

MAX_NESTING = 32

_QUOTED = r'"(?:[^"\\]|\\.)*"' + r"|'[^']*'"
_TOKEN = re.compile(rf"{_QUOTED}|.", re.DOTALL)
_ELEMENT = re.compile(r"([^\s(){}]+)\s*(?:\{(.*)\}|\((.*)\))?", re.DOTALL)
_CLOSERS = {"(": ")", "{": "}"}


class Element(NamedTuple):
    """A pass with its options, or the name of an op with the elements nested under it."""

    name: str
    options: str = ""
    nested: "list[Element] | None" = None


def parse_elements(text: str) -> list[Element]:
    elements = []
    for part in split(text, ","):
        match = _ELEMENT.fullmatch(part)
        if match is None:
            raise InputError(f"expected a pass or 'op(passes)' in the pipeline, but got '{part}'")
        name, options, nested = match.groups()
        inner = None if nested is None else parse_elements(nested)
        elements.append(Element(name, (options or "").strip(), inner))
    return elements


def split(text: str, separators: str) -> list[str]:
    """The non-empty parts of `text` between separators that lie outside brackets and quotes."""
    cuts = [-1, *_separator_offsets(text, separators), len(text)]
    parts = (text[start + 1 : end].strip() for start, end in itertools.pairwise(cuts))
    return [part for part in parts if part]


def _separator_offsets(text: str, separators: str) -> Iterator[int]:
    awaited: list[str] = []
    for match in _TOKEN.finditer(text):
        token = match.group()
        if token in _CLOSERS:
            awaited.append(_CLOSERS[token])
        elif token in ('"', "'"):
            raise InputError(f"unclosed {token} in '{text}'")
        elif token in (")", "}") and (not awaited or awaited.pop() != token):
            raise InputError(f"unbalanced '{token}' in '{text}'")
        elif not awaited and token in separators:
            yield match.start()
        if len(awaited) > MAX_NESTING:
            raise InputError(f"the pipeline is nested more than {MAX_NESTING} deep")
    if awaited:
        raise InputError(f"missing '{awaited[-1]}' in '{text}'")


def quote(value: str) -> str:
    if re.fullmatch(r"[\w.+/:@-]+", value):
        return value
    return json.dumps(value, ensure_ascii=False)


def unquote(text: str) -> str:
    if re.fullmatch(_QUOTED, text, re.DOTALL):
        return json.loads(text, strict=False) if text[0] == '"' else text[1:-1]
    return text[1:-1] if text.startswith("{") and text.endswith("}") else text
