"""What a call will give and do. Each is learnt once, by a probe."""

from collections.abc import Sequence
from typing import Any

from gradgrad._record import ops
from gradgrad._record.indices import at_first_entries
from gradgrad._record.layouts import Layout
from gradgrad._record.ops import NotedOp
from gradgrad._record.recording import Structure
from gradgrad._record.templates import Parts
from gradgrad._record.variants import Outcome, Probe, Variants
from gradgrad._torch.collector import without_collection
from gradgrad._trace.refusal import Untraceable

# By a call's function, settings, template, layouts and numbers.
_known: dict[tuple[Any, ...], tuple[NotedOp, Outcome | Untraceable]] = {}
_KEPT_CALLS = 16384


class CannotWait(Exception):
    """This call has to run at once, on real tensors, for the reason given."""

    def __init__(self, reason: Untraceable) -> None:
        self.reason = reason


class NeedsValues(Exception):
    """This call is better run at once, and needs only the values of its waiting arguments."""


def known_call(
    func: Any, parts: Parts, layouts: Sequence[Layout], scalars: tuple[Any, ...] | None = None
) -> tuple[NotedOp, Outcome]:
    """The op of `func(*args, **kwargs)`, where `parts` has `(*args, kwargs)`, and its outcome."""
    settings = ops.settings()
    key = func, settings, *parts.template, *layouts, *parts.numbers
    if (known := _known.get(key)) is None:
        forms = tuple([layout.form for layout in layouts])
        op = ops.function(func, settings, tuple(parts.template), forms, scalars)
        if len(_known) > _KEPT_CALLS:
            _known.clear()
        known = _known[key] = op, _outcome_of(op, layouts, parts.numbers)
    return known[0], _or_stop(known[1])


def outcome_or_stop(op: NotedOp, layouts: Sequence[Layout], numbers: Sequence[Any]) -> Outcome:
    return _or_stop(_outcome_of(op, layouts, numbers))


def outcome_of_last(whole: Structure, numbers: Sequence[Any]) -> Outcome:
    """For a call that depends on the history of its arguments, which the other calls make."""
    if (last := whole.last_outcome) is None or last[0] != numbers:
        first, given = at_first_entries(whole, numbers)
        if first.probes is None:
            first.probes = Variants()
        found = first.probes.find(given) or _probed(first.probes, first, given)
        last = whole.last_outcome = numbers, _applied(found)
    return _or_stop(last[1])


def _or_stop(outcome: Outcome | Untraceable) -> Outcome:
    if isinstance(outcome, Untraceable):
        raise CannotWait(outcome)
    return outcome


def _outcome_of(
    op: NotedOp, layouts: Sequence[Layout], numbers: Sequence[Any]
) -> Outcome | Untraceable:
    if op.probes is None:
        op.probes = Variants()
    numbers = (*[n for each in layouts for n in each.shape], *numbers)
    if (found := op.probes.find(numbers)) is None:
        key = op, *range(-1, -1 - len(layouts), -1)
        found = _probed(op.probes, Structure(key, tuple(each.form for each in layouts)), numbers)
    return _applied(found)


def _applied(found: tuple[Probe, tuple[int, ...]]) -> Outcome | Untraceable:
    return found[0] if isinstance(found[0], Untraceable) else found[0](found[1])


def _probed(
    variants: Variants[Probe], whole: Structure, numbers: Sequence[Any]
) -> tuple[Probe, tuple[int, ...]]:
    # The tracer takes a second to import.
    with without_collection():
        from gradgrad._record.probes import probe

    return probe(variants, whole, numbers)
