"""Shares out a fused kernel among the scopes that did its work."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from mlirpipe.report.events import Event
from mlirpipe.runtime.program.summary import Summary


def parts_by_scope(
    events: Sequence[Event], summary: Summary, name_of: Callable[[str], str]
) -> Iterator[Event]:
    """Each event as one part for each name that its scopes have. Time and bytes follow flops.

    The flops of a reduction, such as a matmul, are known to be its scope's. Elementwise ops lose
    their scopes in fusion, so theirs are shared as the model's own ops had them.
    """
    elementwise = _elementwise_flops(events, summary)
    for event in events:
        flops = Counter[str]()
        for scope, count in zip(event.scopes, _flops_of_scopes(event, elementwise), strict=False):
            flops[name_of(scope)] += count
        if len(flops := +flops) < 2:
            yield replace(event, scopes=(next(iter(flops), name_of(event.scope)),))
            continue
        reduced = zip(event.scopes, event.reduced_flops, strict=True)
        multiplying = {name_of(scope) for scope, count in reduced if count}
        nbytes = _in_proportion(event.bytes, list(flops.values()))
        for number, (name, count) in enumerate(flops.items()):
            share = count / flops.total()
            yield replace(
                event,
                scopes=(name,),
                seconds=share * event.seconds,
                flops=count,
                bytes=nbytes[number],
                limits={limit: share * seconds for limit, seconds in event.limits.items()},
                int8_saving=share * event.int8_saving,
                precision=event.precision if name in multiplying else None,
                counts={} if number else event.counts,
            )


def _elementwise_flops(events: Sequence[Event], summary: Summary) -> dict[str, int]:
    """By scope, the flops that no event is known to have done, for each event that may have."""
    left, sharers = Counter[str](), Counter[str]()
    for record in summary.records:
        left[record.scope] += record.flops or 0
    for event in events:
        known = event.reduced_flops or (event.flops or 0,)
        left.subtract(dict(zip(event.scopes, known, strict=False)))
        sharers.update(event.scopes if event.reduced_flops else ())
    return {scope: max(0, left[scope]) // count for scope, count in sharers.items()}


def _flops_of_scopes(event: Event, elementwise: dict[str, int]) -> list[int]:
    if not event.reduced_flops or not event.flops:
        return []
    rest = event.flops - sum(event.reduced_flops)
    shares = _in_proportion(rest, [elementwise[scope] for scope in event.scopes])
    return [sum(pair) for pair in zip(event.reduced_flops, shares, strict=True)]


def _in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Integers that add up to `total`. The first takes what rounding leaves."""
    others = [total * weight // (sum(weights) or 1) for weight in weights[1:]]
    return [total - sum(others), *others]
