"""Noticing that a function given to an operator makes a new leaf of what it is differentiated by.

The operator refuses that only where the user's own code does it, and it would see just a replay of
the calls. So such a function is not recorded, and the operator gets the function itself.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from gradgrad._effects.calls import values_among
from gradgrad._record.placeholders import HANDLES
from gradgrad._record.recording import Slot

_Source = Slot | Tensor


class NewLeaves:
    """The leaves that one call of the function makes, and where their values come from."""

    def __init__(self) -> None:
        self._leaves: list[_Source] = []
        # What a value was made from, where the noted calls do not say it. It is kept for its `id`.
        self._origins: dict[int, tuple[_Source, Sequence[_Source]]] = {}

    def add(self, leaf: Tensor) -> None:
        self._leaves += sources([leaf])

    def derive(self, results: Iterable[Tensor], origins: Sequence[_Source]) -> None:
        """`results` come from `origins` by a call that ran at once. Constants have none."""
        for result in sources(results):
            _, earlier = self._origins.get(id(result), (result, ()))  # The call may write to it.
            self._origins[id(result)] = result, [*earlier, *origins]

    def reach(self, roots: Iterable[_Source]) -> bool:
        pending, seen, wanted = list(self._leaves), set(), set(map(id, roots))
        while pending:
            if id(source := pending.pop()) in wanted:
                return True
            if id(source) not in seen:
                seen.add(id(source))
                pending += self._made_from(source)
        return False

    def _made_from(self, source: _Source) -> Sequence[_Source]:
        form: Any = source.layout and source.layout.form if isinstance(source, Slot) else source
        if form is not None and not (form.dtype.is_floating_point or form.dtype.is_complex):
            return ()
        if id(source) in self._origins:
            return self._origins[id(source)][1]
        if not isinstance(source, Slot):
            return ()
        return values_among(source.op.name, source.args) if source.op else [source.snapshot.tensor]


def sources(tensors: Iterable[Tensor]) -> list[_Source]:
    """The value of each placeholder, and each real tensor itself."""
    return [HANDLES[id(x)].slot if id(x) in HANDLES else x for x in tensors]
