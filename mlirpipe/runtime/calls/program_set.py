"""Finds the program that serves a call, and runs it. Every way into mlirpipe ends here."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from mlirpipe.runtime import forks
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.python_host import Mode
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.structure import is_plain_structure

T = TypeVar("T")

_KNOWN_KINDS = 8
"""Of calls, by their structures and keywords, that are taken apart in native code."""


class _Member(NamedTuple):
    key: Hashable
    entry: Entry
    owner: Any


class _Contents:
    """Readers take no lock, so a change makes new contents."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.members, self.by_key = members, dict[Hashable, list[_Member]]()
        for member in members:
            self.by_key.setdefault(member.key, []).append(member)
        self.natives = {k: tuple(m.entry.native for m in each) for k, each in self.by_key.items()}


class ProgramSet(Generic[T]):
    """The programs of one model. A call goes to the oldest that serves it.

    A key has all that a program depends on besides its inputs' sizes and strides. With a
    `capacity`, only the first program is kept, and so many of those that were used last.
    """

    def __init__(self, capacity: int = sys.maxsize) -> None:
        self._capacity, self.contents = capacity, _Contents(())
        self._kinds: dict[Hashable, tuple[Any, ...]] = {}
        self.known_kinds: list[tuple[Any, ...]] = [()]
        """Its one item has a structure, keywords and entries for each recent kind of call."""

    def add(self, key: Hashable, entry: Entry, owner: T) -> None:
        """One thread at a time may change the set. `find` returns the `owner`."""
        members = list(self.contents.members)
        if len(members) > self._capacity:
            members.remove(min(members[1:], key=lambda member: member.entry.last_use))
        self.contents = _Contents([*members, _Member(key, entry, owner)])
        self.forget_kinds()

    def clear(self) -> None:
        self.contents = _Contents(())
        self.forget_kinds()

    def forget_kinds(self) -> None:
        """For when calls like the earlier ones will have other keys."""
        with forks.native_state:
            self._kinds, self.known_kinds[0] = {}, ()

    def find(self, key: Hashable, inputs: Sequence[Any]) -> T | None:
        found = self._member(self.contents, key, inputs)
        return found and found.owner

    def run(self, inputs: list[Any]) -> Any:
        """For programs with no key and no signature: their outputs, or `NotImplemented`.

        It empties `inputs`, so that each is freed after its last use.
        """
        return self._run(self.contents, None, inputs, None, Mode.TAKE_INPUTS)

    def call(self, key: Callable[[Arguments], Hashable], arguments: Arguments) -> Any:
        """The model's result, or `NotImplemented`. Later calls of this kind need no Python."""
        kinds, contents, found = self._kinds, self.contents, key(arguments)
        if found in contents.natives and found not in kinds:
            is_checked = all(each.entry.checks_inputs_itself for each in contents.by_key[found])
            is_native = is_checked and is_plain_structure(arguments.structure)
            kind = arguments.structure, arguments.keywords, contents.natives[found]
            with forks.native_state:
                if kinds is self._kinds:  # Or they have been forgotten since the key was taken.
                    latest = [(found, kind if is_native else ()), *kinds.items()][:_KNOWN_KINDS]
                    self._kinds = dict(latest)
                    self.known_kinds[0] = tuple(filter(None, self._kinds.values()))
        return self._run(contents, found, arguments.tensors, arguments.mutables, Mode.RUN)

    def _member(self, contents: _Contents, key: Hashable, inputs: Sequence[Any]) -> _Member | None:
        found = linker().find(contents.natives.get(key, ()), inputs, None, Mode.ONLY_FIND)
        return None if found is NotImplemented else contents.by_key[key][found]

    def _run(
        self, contents: _Contents, key: Hashable, inputs: Any, mutables: Any, mode: int
    ) -> Any:
        natives = contents.natives.get(key, ())
        profiler = sys.modules.get("torch.autograd.profiler")
        if (
            profiler
            and profiler._is_profiler_enabled
            and (m := self._member(contents, key, inputs))
        ):
            natives = (m.entry.for_profiler().native,)
        return linker().find(natives, inputs, mutables, mode)


class CalledLikeTheModel(linker().callable_class):  # type: ignore[misc]
    """What `mlirpipe.compile` and `mlirpipe.load` return. Its `__call__` is `python_calls.call`."""

    def _use(self, programs: ProgramSet[Any]) -> None:
        self._programs, self._known_kinds = programs, programs.known_kinds

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call_with(Arguments.of(args, kwargs))

    def _call_with(self, arguments: Arguments) -> Any:
        while (result := self._programs.call(self._key, arguments)) is NotImplemented:
            self._serve(arguments)
        return result

    def _key(self, arguments: Arguments) -> Hashable:
        raise NotImplementedError

    def _serve(self, arguments: Arguments) -> Any:
        """Add a program for a call that none serves, or raise an error that says why not."""
        raise NotImplementedError
