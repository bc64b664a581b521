"""`wrt=`: derivatives by tensors that a function closes over."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.reverse import Pullback, pull_back, settled, zeros_for_none
from gradgrad._autodiff.substitution import Substitution, requiring_grad
from gradgrad._effects.watchers import Watcher
from gradgrad._ir.location import user_location
from gradgrad._torch.functorch import followed_by_innermost, transforms_active
from gradgrad._torch.pytree import tensors_in, tree_leaves, tree_map
from gradgrad.errors import DerivativeError

Evaluator = Callable[..., tuple[Tensor, Any]]
Check = Callable[[Tensor, Sequence[Tensor]], None]


def kept(wrt: Any) -> Any:
    """`wrt`, in a form that can be read on every call: a generator runs only once."""
    leaves = tree_leaves(wrt)
    is_leaf = len(leaves) == 1 and leaves[0] is wrt
    if is_leaf and isinstance(wrt, Iterable) and not isinstance(wrt, Tensor | nn.Module | str):
        return tuple(wrt)
    return wrt


def with_parameters(wrt: Any) -> Any:
    """`wrt`, with each module replaced by the parameters that it has now."""
    return tree_map(lambda x: dict(x.named_parameters()) if isinstance(x, nn.Module) else x, wrt)


def closure_pullback(
    f: Evaluator, tensors: list[Tensor], check: Check
) -> "Pullback | _RecordedPullback":
    """As `Pullback`, where `f(*roots) -> (value, aux)` reads `tensors` by itself.

    The roots are the tensors that autograd follows, and `check(value, roots)` sees their graph.
    """
    if transforms_active():
        direct = all(map(followed_by_innermost, tensors))
    else:
        direct = not any(x.is_inference() for x in tensors)
    return (_RecordedPullback if direct else _substituted_pullback)(f, tensors, check)


class _RecordedPullback:
    """Autograd's own answer, which follows history, custom Functions and TorchScript."""

    def __init__(self, f: Evaluator, tensors: list[Tensor], check: Check) -> None:
        self._attached, self._tensors = torch.is_grad_enabled(), tensors
        self._frozen = [x for x in tensors if not x.requires_grad]
        self._ids, self._was_read = set(map(id, tensors)), False
        with requiring_grad(self._frozen), torch.enable_grad():
            with Watcher(after=self._note_read):
                self._recorded, aux = f(*tensors)
            check(self._recorded, tensors)
        self.output, self.aux = settled((self._recorded, aux), attach=self._attached)

    def __call__(self, cotangents: Sequence[Tensor], *, detach: bool = False) -> list[Tensor]:
        attach = self._attached and torch.is_grad_enabled() and not detach
        with requiring_grad(self._frozen):
            found = pull_back([self._recorded], self._tensors, cotangents, attach=attach)
        if not self._was_read and all(gradient is None for gradient in found):
            raise _unreached()
        return settled(zeros_for_none(found, self._tensors), attach=attach)

    def _note_read(
        self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        """Tells a derivative that is truly zero from one by tensors that `f` never uses."""
        if not self._was_read and any(id(x) in self._ids for x in tensors_in((args, kwargs))):
            self._was_read = any(y.requires_grad for y in tensors_in(result))


def _substituted_pullback(f: Evaluator, tensors: list[Tensor], check: Check) -> Pullback:
    """Where autograd cannot be asked, the closed-over tensors are turned into arguments."""
    if len({id(x) for x in tensors}) < len(tensors):
        raise ValueError(f"{user_location()}: `wrt` names a tensor twice. Name each one once.")

    def refusal(place: str) -> str:
        return (
            f"{user_location()}: a tensor of `wrt` is read {place}. Under `torch.vmap` and "
            "`torch.func`, that read cannot be followed. Make the tensor an argument of `f` and "
            "use `argnums`; `torch.func.functional_call` does that for a module."
        )

    def of_stand_ins(*stand_ins: Tensor) -> tuple[Any, Any]:
        with Substitution(tensors, stand_ins, refusal) as substitution:
            output, aux = f(*stand_ins)
        substitution.refuse_missed_reads(output, history=True)
        if not substitution.was_read:
            raise _unreached()
        check(output, stand_ins)
        return output, aux

    return Pullback(of_stand_ins, tensors)


def _unreached() -> DerivativeError:
    return DerivativeError(
        f"{user_location()}: `f` reaches none of the tensors in `wrt`. Pass the very tensors that "
        "`f` reads: a slice or a copy made beforehand is another tensor, and a value computed "
        "under `no_grad` or detached has no history to follow."
    )
