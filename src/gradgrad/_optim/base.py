"""What the optimizers share: their parameters, their stored state, and how they report a stall."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gradgrad._ir.location import user_location
from gradgrad._optim.weights import Weights, trained
from gradgrad._torch.pytree import map_tensors

FORMAT_VERSION = 1

_CAUSES = {
    "converged": "the gradient is zero. If the loss is still large, check that it depends on the "
    "parameters, and that they do not all start at zero",
    "precision": "rounding hides any further decrease of the loss",
    "non-finite": "the loss or its gradient is NaN or infinite however short the move. gg.check "
    "names the operator",
    "no-descent": "the loss does not fall along its gradient. It has a kink here, or the gradient "
    "is not that of the loss, as after detach() or clipping",
}
# Options of PyTorch's optimizers that would otherwise be ignored in silence.
_FOREIGN_OPTIONS = {
    "momentum": "it keeps curvature instead. Remove it",
    "weight_decay": "it minimises only the loss. Add the penalty to that",
}


class Stall(NamedTuple):
    """Why the last step could not lower the loss any further."""

    kind: str
    message: str

    def __str__(self) -> str:
        return self.message


def as_number(loss: Any) -> float:
    if isinstance(loss, float | int) or (isinstance(loss, Tensor) and loss.numel() == 1):
        return loss.item() if isinstance(loss, Tensor) else float(loss)
    given = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
    raise TypeError(
        f"{user_location()}: the closure returned {given}, not one number. End it with "
        "`loss.backward()` and `return loss`."
    )


class SecondOrder(Optimizer):
    """All groups form one problem, whose state is filed under the first parameter."""

    def __init__(self, params: ParamsT, lr: float | Tensor, **options: int) -> None:
        """`lr` is never read. It is in each group because trainers and schedulers expect it."""
        for name, value in options.items():
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, not {type(value).__name__}")
            if value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        super().__init__(params, {"lr": lr, **options})
        if not self._all_parameters():
            raise ValueError(f"{user_location()}: the groups hold no parameters")
        if any(p.requires_grad for p in self._all_parameters()):
            self._check_size(Weights(trained(self._all_parameters())))

    _method: str
    # Neither is stored or pickled: a resumed run works both out again.
    _last_loss: float | None = None
    _weights: "tuple[Any, Weights] | None" = None

    @property
    def stall(self) -> Stall | None:
        """Why the last step ended early, with `.kind` and `.message`. `None` if it did not."""
        kind = self._shared["stall"]
        return kind and Stall(kind, f"{self._method} has stalled: {_CAUSES[kind]}.")

    @property
    def _shared(self) -> dict[str, Any]:
        shared = self.state[self._all_parameters()[0]]
        if not shared:  # At first, or after the user has cleared the state to start afresh.
            shared.update(optimizer=self._method, version=FORMAT_VERSION, n_iter=0, stall=None)
            shared.update(largest_loss=0.0, advised=False, sizes=[], curvature={})
        return shared

    def _all_parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name, cure in _FOREIGN_OPTIONS.items():
            if isinstance(param_group, dict) and param_group.get(name):
                raise ValueError(f"{user_location()}: {self._method} takes no {name!r}: {cure}.")
        super().add_param_group(param_group)

    def _option(self, name: str) -> int:
        values = {group[name] for group in self.param_groups}
        if len(values) > 1:
            raise ValueError(
                f"{user_location()}: the groups have different values of {name}, but they move "
                f"together. Pass it once, as in {self._method}(groups, {name}={max(values)})."
            )
        return values.pop()

    def _check_closure(self, closure: Any) -> None:
        if not callable(closure):
            raise TypeError(
                f"{user_location()}: {self._method} evaluates the loss many times in a step. Call "
                "step(closure), with a function that computes the loss, calls backward() and "
                "returns the loss."
            )

    def _check_size(self, weights: Weights) -> None:
        """Raise if the method cannot hold what it needs for these weights."""

    def _begin(self) -> Weights:
        """The weights that train now. Curvature that was learnt for other weights is dropped."""
        everything, shared = self._all_parameters(), self._shared
        moving = trained(everything)
        key = [(id(p), p.shape, p.dtype, p.device) for p in moving]
        if self._weights is None or self._weights[0] != key:
            self._weights = key, Weights(moving)
        weights = self._weights[1]
        sizes = [p.numel() * p.requires_grad for p in everything]
        if sizes != shared["sizes"]:
            self._check_size(weights)
            shared.update(sizes=sizes, curvature={})
        shared["stall"] = None
        return weights

    def _first_loss(self, evaluate: Callable[[], float], weights: Weights) -> None:
        """Evaluate at the starting point until the loss is known to be finite and repeatable."""
        losses = [evaluate()]
        # A loss that gives the very bits on which the last step ended has just repeated itself.
        if losses[0] == self._last_loss:
            return
        tolerance = weights.epsilon ** (2 / 3)
        # A compiled loss rounds differently from the one or two eager calls with which it starts.
        # So the first losses may be set aside, if three in a row then agree.
        while len(losses) < 5:
            if not math.isfinite(losses[-1]):
                raise ValueError(
                    f"{user_location()}: the loss is {losses[-1]} before {self._method} has moved "
                    "the weights. gg.check(loss) names the operator behind it."
                )
            losses.append(evaluate())
            agree = all(math.isclose(x, losses[-1], rel_tol=tolerance) for x in losses[-3:])
            # Two dropout masks can give one loss by chance, so a new function is asked thrice.
            if agree and (len(losses) > 2 or self._last_loss is not None):
                self._shared["largest_loss"] = max(self._shared["largest_loss"], abs(losses[-1]))
                return
        raise ValueError(
            f"{user_location()}: the loss was both {min(losses):.9g} and {max(losses):.9g} at the "
            f"same weights, so {self._method} cannot compare one point with another. Draw points "
            "and noise before step(), not inside it, and turn dropout off with model.eval()."
        )

    def _end(self, loss: float, weights: Weights) -> None:
        shared, self._last_loss = self._shared, loss
        fallen = 0 < loss < weights.epsilon * shared["largest_loss"]
        limited = fallen or (shared["stall"] == "precision" and loss != 0)
        if limited and weights.epsilon > torch.finfo(torch.float64).eps and not shared["advised"]:
            shared["advised"] = True
            warnings.warn_explicit(
                f"at a loss of {loss:.1e}, {self._method} is near the limit of float32, which "
                "solves an equation to about four digits. More need float64: call "
                "model.double(), and make the points float64 too.",
                UserWarning,
                *user_location(),
            )

    def state_dict(self) -> dict[str, Any]:
        def copied(_: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
            # A live matrix beside a copy of the counters would describe no single moment.
            return stored | {"state": {0: map_tensors(Tensor.clone, self._shared)}}

        # As the first of the hooks, this leaves the last word to the user's.
        with self.register_state_dict_post_hook(copied, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        stored: dict[str, Any] = {}

        # PyTorch would round each tensor to its parameter's dtype, and take strings apart. So the
        # state is set aside after the user's first hooks, and put in place before their last ones.
        def set_aside(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            stored.update(next(iter(given["state"].values()), {}))
            self._check_stored(stored)
            groups = [{"lr": self.defaults["lr"]} | group for group in given["param_groups"]]
            return given | {"state": {}, "param_groups": groups}

        def put_in_place(_: Optimizer) -> None:
            device = self._all_parameters()[0].device
            self._shared.update(map_tensors(lambda t: t.to(device, copy=True), stored))
            self._last_loss = None

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_in_place, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check_stored(self, stored: dict[str, Any]) -> None:
        if stored.get("optimizer") != self._method:
            raise ValueError(
                f"{user_location()}: this is not the state of gg.optim.{self._method}. To change "
                "optimizers, load only the model's state."
            )
        if stored["version"] > FORMAT_VERSION:
            raise ValueError(
                f"{user_location()}: this state has format {stored['version']}, and this gradgrad "
                f"reads up to {FORMAT_VERSION}. Upgrade gradgrad."
            )
        parameters = self._all_parameters()
        if any(n not in (0, p.numel()) for n, p in zip(stored["sizes"], parameters, strict=False)):
            raise ValueError(
                f"{user_location()}: this state belongs to parameters of other sizes. Build the "
                "model as it was when the state was saved."
            )
