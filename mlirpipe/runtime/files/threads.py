"""Shares work on large memory among threads."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def on_threads(work: Callable[[T], object], items: Sequence[T]) -> None:
    """Calls `work`, which should release the GIL, for each item. It raises what a call raises."""
    torch = sys.modules.get("torch")
    count = min(len(items), torch.get_num_threads() if torch else len(os.sched_getaffinity(0)))
    rest, errors = iter(items), list[BaseException]()

    def share() -> None:
        try:
            for item in rest:
                if errors:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    others = [threading.Thread(target=share) for _ in range(count - 1)]
    for thread in others:
        thread.start()
    share()
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]
