"""With no GPU, a kernel's best estimate wins once the emulator has found its values right."""

import math
import time
from collections.abc import Callable, Sequence

from mlirpipe.tuning.racing import Picks, Verdict
from mlirpipe.tuning.search.task import WORTHWHILE, Candidate, Task

Entries = Sequence[tuple[Task, Candidate]]
Check = Callable[[Entries, float], Entries]
"""Gives the entries that prove right by a deadline, and disqualifies those that prove wrong."""

_FLOPS, _BYTES = 2e8, 2e7
"""Roughly what the emulator gets through in a second."""
_MARGIN = 1.5
"""Another schedule of the same kernel may take longer to emulate."""


def rough_seconds(task: Task) -> float:
    """What a check takes, before any has been timed."""
    return 0.5 + (task.use.flops or 0) / _FLOPS + task.use.bytes / _BYTES


class Winners:
    """The checked winners so far, and the time that checking the others needs."""

    def __init__(self, tasks: Sequence[Task], check: Check) -> None:
        self._picks: Picks = {task: task.incumbent for task in tasks}
        self._check = check
        self._slowness: float | None = None
        """How many times `rough_seconds` a check has taken here."""

    def time_a_check(self, deadline: float) -> None:
        """Check the first winner at once. That secures it, and shows how much time to keep."""
        started = time.monotonic()
        if self._slowness is None and started < deadline and (first := self._unchecked()[:1]):
            self._picks.update(self._check(first, deadline))
            self._slowness = (time.monotonic() - started) / rough_seconds(first[0][0])

    def check_all(self, deadline: float) -> None:
        self.time_a_check(deadline)
        while self._unchecked() and time.monotonic() < deadline:
            self._picks.update(self._check(self._unchecked(), deadline))

    def seconds_to_keep(self, slots: int, share: float) -> float:
        """For all checks if they fit in `share` seconds, and always for the longest of them."""
        checks = [self._seconds(task) for task in self._picks if task.finalists]
        return max([min(sum(checks) / slots, share), *checks])

    def verdict(self) -> Verdict:
        late = [task for task, _ in self._unchecked()]
        before = sum(task.use.calls * (task.default_seconds or 0.0) for task in self._picks)
        after = before - sum(task.gain(pick.ratio) for task, pick in self._picks.items())
        judged = {t: p for t, p in self._picks.items() if t not in late or p is not t.incumbent}
        if not late:
            return Verdict(judged, before, after)
        needed = math.ceil(max(map(self._seconds, late)))
        remark = (
            f"{len(late)} winners are yet to be checked in the emulator, which needs {needed} s"
            " or more for one: tune again, with a budget above that, and they are checked first"
        )
        return Verdict(judged, before, after, remark)

    def _seconds(self, task: Task) -> float:
        return _MARGIN * (self._slowness or 1.0) * rough_seconds(task)

    def _unchecked(self) -> Entries:
        leaders = [(task, task.finalists[0]) for task in self._picks if task.finalists]
        better = [(t, e) for t, e in leaders if e.ratio < WORTHWHILE * self._picks[t].ratio]
        return sorted(better, key=lambda pair: -pair[0].gain(pair[1].ratio))
