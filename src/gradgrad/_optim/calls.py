"""One call of the user's function, which is a closure or a function of residuals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.scope import eagerly
from gradgrad._effects.calls import BACKWARD
from gradgrad._effects.watchers import Arguments, Watcher
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import tensors_in, tree_leaves


class OneCall(NamedTuple):
    returned: Any
    losses: list[Tensor]  # Those that it called `backward()` on. A function of residuals has none.

    @property
    def results(self) -> list[Tensor]:
        return self.losses or tensors_in(self.returned)


class Losses(Watcher):
    """Notes the loss of each backward pass, and has the pass retain its graph."""

    def __init__(self) -> None:
        super().__init__(self._note)
        self.found: list[Tensor] = []
        self.are_seeded = False  # Whether a pass was given a gradient to start from.

    def _note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if func not in BACKWARD:
            return None
        roots = tensors_in(args[0])
        seeds = tree_leaves(kwargs.get("gradient", kwargs.get("grad_tensors")))
        with without_function_modes(), torch.enable_grad():
            for root, seed in zip(roots, seeds + [None] * len(roots), strict=False):
                # The closure may go on to write to its loss.
                self.found.append(root.clone() if seed is None else (root * seed.detach()).sum())
                self.are_seeded |= seed is not None
        return args, kwargs | {"retain_graph": True}


def called(function: Callable[[], Any]) -> OneCall:
    """The call in eager mode, where a compiled function too leaves an ordinary autograd graph."""
    losses = Losses()
    with losses, eagerly(), higher_order():
        return OneCall(function(), losses.found)
