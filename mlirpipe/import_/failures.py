"""Handles the exceptions of code that may raise anything: the user's, PyTorch's and MLIR's."""

import re


def cause_of(error: BaseException) -> str:
    """The first paragraph of the error's message, on one line."""
    text = str(getattr(error, "message", error)).strip()
    # A colon at the end of a paragraph announces the next one.
    return " ".join(re.split(r"(?<![:\s])\s*\n\s*\n", text)[0].split())


def reraise_interrupt(error: BaseException) -> None:
    """Raise the Ctrl-C behind `error`, if a library has wrapped one in an error of its own."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if isinstance(link, KeyboardInterrupt):
            raise link from None
        seen.append(link)
        link = link.__cause__ or link.__context__
