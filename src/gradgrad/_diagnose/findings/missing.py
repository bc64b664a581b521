"""A program that dies on a `None`, which autograd gave it in place of a gradient."""

from torch import Tensor

from gradgrad._autodiff import graph_errors
from gradgrad._diagnose.findings import wording
from gradgrad._diagnose.report import Finding
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.flow import flows
from gradgrad._diagnose.watch.places import stack_of
from gradgrad._diagnose.watch.record import UserCall
from gradgrad._effects.walk import leaf_of, nodes_below


def missing_gradient(run: WatchedRun, error: BaseException) -> Finding | None:
    """The finding for `error`, if it is about a gradient that is `None`."""
    if "None" not in str(error):
        return None
    end = stack_of(error)
    for call, tensor in reversed(run.calls.missing_gradients.values()):
        if flows(call.stack, end):
            return _empty_attribute(run, call, tensor)
    for taken in reversed(run.derivatives.taken):
        unused = [x for x, found in zip(taken.inputs, taken.results, strict=False) if found is None]
        if unused and not taken.internal and flows(taken.call.stack, end):
            is_slice = any(x.grad_fn is not None for x in unused)
            fault = graph_errors.LATE_SLICE if is_slice else graph_errors.UNUSED
            cause = f"This derivative is `None`, as `allow_unused=True` permits. {fault.cause}"
            return wording.finding(run, "vanishing_derivative", taken.call, cause, fault.cure)
    return None


def _empty_attribute(run: WatchedRun, call: UserCall, tensor: Tensor) -> Finding:
    roots = [y for backward in run.passes[-1:] for y in backward.roots]
    is_reached = any(leaf_of(node) is tensor for node in nodes_below(y.grad_fn for y in roots))
    if not tensor.requires_grad:
        why = "the tensor does not require grad."
        cure = "Before the forward pass, write:\n    x.requires_grad_()"
    elif not tensor.is_leaf:
        why = (
            "the tensor is a result, as that of `.to()` or of `2 * x` is, and only leaves keep one."
        )
        cure = (
            "Make it a leaf last, or ask for the derivative:\n"
            "    x = x.to(device).detach().requires_grad_()\n"
            "    (slope,) = torch.autograd.grad(y, x, torch.ones_like(y))"
        )
    elif not roots or is_reached:
        why = "no `backward()` has given the tensor a gradient since it was made or cleared."
        cure = "Read it after `backward()` and before `zero_grad()`. `autograd.grad` never sets it."
    else:
        why = (
            f"the loss at {wording.line_of(run.passes[-1].call)} does not depend on the tensor. "
            "That is usual for the last bias, when a loss holds only slopes."
        )
        cure = (
            "If the loss should depend on it, look for a `.detach()` on the way. If not, skip it:\n"
            "    if weight.grad is not None:"
        )
    return wording.finding(run, "lost_gradient", call, f"This `.grad` is `None`, since {why}", cure)
