"""The parts that findings have in common."""

import inspect
from types import FunctionType
from typing import Any

from gradgrad._autodiff.composites import hides_twins
from gradgrad._autodiff.registry import is_mended
from gradgrad._diagnose.report import Finding, Kind
from gradgrad._diagnose.watch.evaluation import WatchedRun
from gradgrad._diagnose.watch.places import definition
from gradgrad._diagnose.watch.record import UserCall
from gradgrad._ir.location import Location


def finding(run: WatchedRun, kind: Kind, call: UserCall, *lines: str) -> Finding:
    if call.entry is not None:
        lines = (f"Your code comes to this line from {call.entry}.", *lines)
    return Finding(kind, "\n".join(lines), call.location, run.subject.path(call))


def line_of(call: UserCall) -> Location:
    """Where `call` is made, or where the user's own code enters the package that makes it."""
    return call.entry or call.location


def subject_of(run: WatchedRun, call: UserCall) -> str:
    """`call`, as the subject of a sentence."""
    name = f"`{call.name}`"
    if call.is_custom:
        defined = definition(call.func.backward)
        name = f"the custom Function {name}" + (
            f" (its backward is at {defined})" if defined else ""
        )
    path = run.subject.path(call)
    return f"{name} in {path}" if path else name


def use_register(custom: Any) -> str:
    return (
        "Write `backward` in torch operations on the Function's saved inputs and outputs alone, or "
        "give it a twin in plain torch operations:\n"
        f"    gg.register({custom.__name__}, lambda x: ...)  # used inside gg.higher_order()"
    )


def is_once_differentiable(custom: Any) -> bool:
    backward = custom.backward
    while backward is not None:
        code = getattr(backward, "__code__", None)
        if code is not None and code.co_qualname.startswith("once_differentiable."):
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False


def leaves_autograd(custom: Any) -> bool:
    """Whether the backward of a custom Function makes no attempt to be differentiable."""
    code = getattr(inspect.unwrap(custom.backward), "__code__", None)
    names = set(code.co_names if code else ())
    return is_once_differentiable(custom) or bool(names & {"numpy", "from_numpy", "no_grad"})


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def opaque_backward(run: WatchedRun, call: UserCall) -> Finding:
    why = "is `once_differentiable`" if is_once_differentiable(call.func) else "leaves autograd"
    return finding(
        run,
        "not_differentiable",
        call,
        f"The loss needs a second derivative of {subject_of(run, call)}, whose backward {why}.",
        use_register(call.func),
    )


def has_twin(call: UserCall) -> bool:
    return is_mended(call.func) or (type(call.func) is FunctionType and hides_twins(call.func))


def mend(call: UserCall) -> str:
    """The cure for an operator of PyTorch's whose rule is wrong or missing."""
    if has_twin(call):
        return (
            "Compute the loss where gradgrad supplies the rule:\n"
            "    with gg.higher_order():\n"
            "        value = loss(x)"
        )
    return (
        "Write it out in simpler torch operations, here or as a twin:\n"
        "    gg.register(op, written_out)  # used inside gg.higher_order()"
    )
