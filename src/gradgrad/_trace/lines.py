"""Which line of the user's code each node of a trace comes from."""

from bisect import bisect_right

from gradgrad._ir.location import Location, current_line, user_location
from gradgrad._torch.dispatch import running_node
from gradgrad._torch.history import clock, recorded_at


class SourceLines:
    """An operator in a backward pass gets the line of the operator whose derivative it is."""

    def __init__(self) -> None:
        self._start = clock()
        self._times: list[int] = []
        self._lines: list[Location] = []

    def next(self) -> Location:
        """Call it once for each node, as that is recorded."""
        where = current_line.get() or user_location()
        if (node := running_node()) is not None and recorded_at(node) >= self._start:
            # Autograd makes an operator's node just before the tracer sees that operator.
            index = bisect_right(self._times, recorded_at(node))
            where = self._lines[index] if index < len(self._lines) else where
        self._times.append(clock())
        self._lines.append(where)
        return where
