"""Which line of the user's code each node of a trace comes from."""

from gradgrad._effects.walk import Makers
from gradgrad._ir.location import Location, current_line, user_location
from gradgrad._torch.dispatch import running_node


class SourceLines:
    """An operator in a backward pass gets the line of the operator whose derivative it is."""

    def __init__(self) -> None:
        self._lines: Makers[Location] = Makers()

    def next(self) -> Location:
        """Call it once for each node, as that is traced."""
        forward = None if (node := running_node()) is None else self._lines.of(node)
        where = forward or current_line.get() or user_location()
        # Autograd makes an operator's node just before a dispatch mode sees that operator.
        self._lines.claim(where)
        return where
