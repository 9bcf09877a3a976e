"""Between text and tokens, with the `tokenizers` library and Jinja alone."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from importlib.util import find_spec
from typing import Any, NoReturn

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.generator import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Text:
    def __init__(self, saved: Tokenizer | None) -> None:
        if saved is None:
            raise InputError("the generator has no tokenizer: pass one to compile_generator")
        if not (find_spec("tokenizers") and find_spec("jinja2")):
            raise InputError("text needs the packages tokenizers and jinja2: install them")
        import tokenizers

        self._saved, self._tokenizer = saved, tokenizers.Tokenizer.from_buffer(saved.definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._stream = tokenizers.decoders.DecodeStream

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except TypeError:
            raise InputError(f"the text must be a string of valid Unicode: {text!r:.60}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def pieces(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text of `tokens`, as each character is complete. It continues that of `before`."""
        stream = self._stream(list(before), skip_special_tokens=True)
        return filter(None, (stream.step(self._tokenizer, token) for token in tokens))

    def conversation(self, messages: Any, tools: Any, variables: dict[str, Any]) -> list[int]:
        """The tokens of the messages, and of the start of the reply."""
        import jinja2

        templates = self._saved.chat_templates
        if not (source := (tools and templates.get("tool_use")) or templates.get("default")):
            raise InputError("the model has no chat template: `complete` continues a plain text")
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(each, dict) and "role" in each for each in messages):
            raise InputError('messages must be a list like [{"role": "user", "content": "Hello"}]')
        given = {"messages": messages, "tools": tools, "documents": None}
        given |= {**self._saved.special_tokens, "add_generation_prompt": True, **variables}
        try:
            return self.encode(_template(source).render(given), add_special_tokens=False)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from error


def ends_a_string(decode: Callable[..., str], tokens: list[int], strings: Sequence[str]) -> bool:
    """Whether one of the strings ends within the last token."""
    tail = tokens[-max(len(each.encode()) for each in strings) - 2 :]
    text, known = decode(tail), len(decode(tail[:-1]).rstrip(_UNFINISHED))
    return any(each in text[max(known - len(each) + 1, 0) :] for each in strings)


@functools.lru_cache(maxsize=8)
def _template(source: str) -> Any:
    """With the options and the names that transformers gives a chat template."""
    from jinja2 import TemplateError, ext, sandbox

    class Marked(ext.Extension):
        """`{% generation %}` only marks the assistant's words for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Marked, ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    names = {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, names)
