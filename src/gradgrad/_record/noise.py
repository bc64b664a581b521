"""The draws of a function that is called once, but stands for every step or every sample.

Each of those is owed noise of its own. So a draw is either kept with the means to make it again,
or shows in the generators' state, and then the function cannot be recorded.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gradgrad._effects.generators import default_generators
from gradgrad._torch.interception import without_function_modes

Draw = Callable[[], list[Tensor]]


class Noise:
    def __init__(self) -> None:
        self.draws: list[tuple[Draw, list[Tensor]]] = []
        self.is_complete = True
        self._states = _states()

    def add(self, make: Draw, made: list[Tensor]) -> None:
        self.draws.append((make, made))
        self._states = _states()

    def look_for_others(self) -> None:
        """Note whether anything has been drawn since the last `add`."""
        with without_function_modes():
            self.is_complete &= all(map(torch.equal, self._states, now := _states()))
        self.is_complete &= len(now) == len(self._states)


def _states() -> list[Tensor]:
    return [generator.get_state() for generator in default_generators()]
