"""Building blocks for twins that need a derivative rule of their own, at every order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.reverse import Pullback, is_differentiable, pushforward
from gradgrad._effects.replayed import Replayed
from gradgrad._torch.functions import forward_mode_enabled
from gradgrad._torch.interception import primal
from gradgrad._torch.pytree import split_tensors

Flat = Callable[..., Sequence[Tensor]]


class Rule(torch.autograd.Function):
    """A Function that saves its tensor inputs, and whose `tangents` can be nested."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.options = [x for x in inputs if not isinstance(x, Tensor)]
        ctx.set_materialize_grads(False)


def nestable(jvp: Callable[..., Any]) -> Any:
    """Make `jvp(options, inputs, *tangents)` a `jvp` method that outer tangents pass through."""

    def method(ctx: Any, *tangents: Any) -> Any:
        with forward_mode_enabled(True):
            return jvp(ctx.options, [primal(x) for x in ctx.saved_tensors], *tangents)

    return staticmethod(method)


class _Linear(Rule):
    @staticmethod
    def forward(x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
        return apply(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        return None if cotangent is None else _Linear.apply(cotangent, *ctx.options), None

    jvp = nestable(lambda options, _, tangent, __: _Linear.apply(tangent, *options))


def symmetric_map(apply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`apply(x)`, for a linear `apply` that is its own transpose."""
    return _Linear.apply(x, apply)


def through_reverse(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`op(*args, **kwargs)`, with every derivative in any mode worked out in reverse mode alone."""
    return _through(_ThroughReverse, op, args, kwargs)


def through_plain_autograd(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The same, for an `op` that cannot run under `torch.func`. A `vmap` becomes a loop."""
    # Each derivative evaluates `op` again, and must meet the same random draws.
    return _through(_ThroughLoop, higher_order()(Replayed(op)), args, kwargs)


def _through(rule: Any, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tensors, rebuild_arguments = split_tensors((args, kwargs))
    rebuilders: list[Callable[[Any], Any]] = []

    def flat(*inputs: Tensor) -> list[Tensor]:
        args, kwargs = rebuild_arguments(inputs)
        outputs, rebuild = split_tensors(op(*args, **kwargs))
        rebuilders[:] = [rebuild]
        return outputs

    outputs = rule.apply(rule, flat, *tensors)
    return rebuilders[0](outputs)


def _with_fixed(f: Flat, inputs: Sequence[Tensor], moving: Sequence[int]) -> Callable[..., Any]:
    def partial(*moved: Tensor) -> tuple[Sequence[Tensor], None]:
        replaced = dict(zip(moving, moved, strict=True))
        return f(*(replaced.get(i, x) for i, x in enumerate(inputs))), None

    return partial


def _present(values: Sequence[Any]) -> dict[int, Tensor]:
    return {i: v for i, v in enumerate(values) if v is not None and is_differentiable(v)}


def _jvp(options: Sequence[Any], inputs: Sequence[Tensor], *tangents: Any) -> Any:
    (rule, whole), given, count = options, _present(tangents[2:]), len(inputs)

    def pushed(*operands: Tensor) -> Sequence[Tensor]:
        f = _with_fixed(whole, operands[:count], list(given))
        return pushforward(f, [operands[i] for i in given], operands[count:])[1]

    outputs = rule.apply(rule, pushed, *inputs, *given.values())
    return tuple(y if is_differentiable(y) else None for y in outputs)


class _ThroughReverse(Rule):
    """Each derivative of this Function is this Function again, over a larger `f`."""

    @staticmethod
    def forward(rule: Any, f: Flat, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.clone() for y in f(*inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        (rule, f), inputs, given = ctx.options, ctx.saved_tensors, _present(cotangents)
        count, outputs = len(inputs), len(cotangents)
        moving = [i for i in range(count) if ctx.needs_input_grad[i + 2]]

        def pulled(*operands: Tensor) -> Sequence[Tensor]:
            seeds = dict(zip(given, operands[count:], strict=True))
            pull = Pullback(_with_fixed(f, operands[:count], moving), [operands[i] for i in moving])
            return pull([seeds.get(i) for i in range(outputs)])

        gradients = rule.apply(rule, pulled, *inputs, *given.values())
        found = dict(zip(moving, gradients, strict=True))
        return None, None, *(found.get(i) for i in range(count))

    jvp = nestable(_jvp)


class _ThroughLoop(_ThroughReverse):
    """Its `f` only ever runs beneath all the transforms."""

    generate_vmap_rule = False

    @staticmethod
    def vmap(info: Any, in_dims: Any, rule: Any, f: Flat, *inputs: Tensor) -> Any:
        def member(i: int) -> list[Tensor]:
            pairs = zip(inputs, in_dims[2:], strict=True)
            return [x if axis is None else x.select(axis, i) for x, axis in pairs]

        members = [rule.apply(rule, f, *member(i)) for i in range(info.batch_size)]
        outputs = tuple(map(torch.stack, zip(*members, strict=True)))
        return outputs, (0,) * len(outputs)
