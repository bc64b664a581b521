"""What a call will give and do. Each is learnt once, by a probe."""

from collections.abc import Sequence
from typing import Any

from gradgrad._record.indices import at_first_entries
from gradgrad._record.layouts import Layout
from gradgrad._record.ops import NotedOp
from gradgrad._record.recording import Recording, Slot, Structure
from gradgrad._record.variants import Outcome, Probe, Variants
from gradgrad._trace.refusal import Untraceable


def outcome_of(
    op: NotedOp, layouts: Sequence[Layout], numbers: Sequence[Any]
) -> Outcome | Untraceable:
    if op.probes is None:
        op.probes = Variants()
    numbers = (*[n for each in layouts for n in each.shape], *numbers)
    if (found := op.probes.find(numbers)) is None:
        key = op, *range(-1, -1 - len(layouts), -1)
        alone = Structure(key, tuple(each.form for each in layouts))
        found = _probed(op.probes, alone, numbers)
    return found[0] if isinstance(found[0], Untraceable) else found[0](found[1])


def outcome_of_last(calls: Sequence[Slot]) -> Outcome | Untraceable:
    """For a call that depends on the history of its arguments, which the other calls make."""
    recording = Recording(calls)
    whole, numbers = at_first_entries(recording.structure, recording.numbers)
    if whole.probes is None:
        whole.probes = Variants()
    found = whole.probes.find(numbers) or _probed(whole.probes, whole, numbers)
    return found[0] if isinstance(found[0], Untraceable) else found[0](found[1])


def _probed(
    variants: Variants[Probe], whole: Structure, numbers: Sequence[Any]
) -> tuple[Probe, tuple[int, ...]]:
    # The tracer takes a second to import.
    from gradgrad._record.probes import probe

    return probe(variants, whole, numbers)
