"""gradgrad's operators and `torch.func`'s transforms, each as one noted call with a body."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from operator import is_not
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from gradgrad._autodiff.scope import eagerly
from gradgrad._autodiff.stop_gradient import Tree, stop_gradient
from gradgrad._losses.adversarial import adversarial
from gradgrad._operators.closures import kept, with_parameters
from gradgrad._operators.products import vjp
from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._record.nested import (
    Closure,
    bound,
    capture,
    note_with_body,
    record_or_run,
    tracked_copy,
)
from gradgrad._record.noise import Noise
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.rerooting import sources
from gradgrad._record.templates import Constant, Parts, filled
from gradgrad._torch import transforms
from gradgrad._torch.pytree import split_tensors, tensors_in
from gradgrad._trace.refusal import Untraceable

Options = ParamSpec("Options")
Result = TypeVar("Result")


def _captured(
    mode: RecordingMode,
    f: Callable[..., Any],
    args: Sequence[Any],
    bind: Callable[[int, Tensor], Tensor] | None = None,
    targets: Sequence[Tensor] = (),
    noise: Noise | None = None,
) -> Closure:
    """`f` on placeholders for `args`. Without `bind`, they are what reverse mode would pass."""
    parts = Parts(args)
    if parts.foreign:
        raise CannotWait(Untraceable("passes an operator an object that is no plain container"))
    if not (parts.tensors or targets):
        raise CannotWait(Untraceable("gives an operator bad arguments"))
    with torch.set_grad_enabled(bind is None or torch.is_grad_enabled()):
        given = [
            bound(mode, tracked_copy, x) if bind is None else bind(index, x)
            for index, x in enumerate(parts.tensors)
        ]
        arguments = filled(parts.template, given, parts.numbers)
        captured = capture(mode, lambda: f(*arguments), given, exact=bind is None, noise=noise)
    if bind is None:
        _stop_at_new_leaves(captured, targets)
    elif any(map(is_not, sources(given), captured.nesting.arguments)):
        # These operators pass the caller's own memory, and the body has only a copy.
        raise CannotWait(Untraceable("writes to the argument of a transform"))
    return captured


def _stop_at_new_leaves(captured: Closure, targets: Sequence[Tensor]) -> None:
    """The operator differentiates by the function's arguments, or by `targets`."""
    if captured.nesting.leaves.reach([*captured.nesting.arguments, *sources(targets)]):
        cure = "If a constant is meant, use gg.stop_gradient in place of .detach()."
        raise CannotWait(Untraceable("makes a new leaf of an operator's argument", cure))


def _chosen(f: Any, args: Sequence[Any], kwargs: Any, argnums: Any) -> tuple[Any, list[Any], Any]:
    """`f` as a function of the arguments at `argnums` alone; those; and their new `argnums`."""
    several = isinstance(argnums, Sequence)
    listed = list(argnums) if several else [argnums]
    if not all(type(i) is int and -len(args) <= i < len(args) for i in listed):
        raise CannotWait(Untraceable("gives a bad argnums"))
    positions = [i % len(args) for i in listed]
    if len({*positions}) < len(positions):
        raise CannotWait(Untraceable("gives a bad argnums"))

    def of_chosen(*chosen: Any) -> Any:
        changed = dict(zip(positions, chosen, strict=True))
        return f(*[changed.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    return of_chosen, [args[i] for i in positions], tuple(range(len(listed))) if several else 0


def _frozen(options: Any) -> Any:
    """Options are a part of the operator. No number among them is a size."""
    parts = Parts([options])
    template = tuple(parts.template), tuple(parts.numbers)
    return Constant(template), parts.tensors


def _thawed(template: Any, tensors: Sequence[Tensor]) -> Any:
    return filled(template[0], tensors, template[1])[0]


def _call_factory(f: Any, factory: Any, frozen: Any, tensors: Any, args: Any) -> Any:
    positional, named = _thawed(frozen, tensors)
    return factory(f, *positional, **named)(*args)


class Differentiated:
    """What `grad`, `jacobian` and their kin give: `factory(f, *args, **options)`."""

    # The proof that Python may be skipped follows `__dict__`, and has no need of the operator.
    __slots__ = ("__dict__", "_operator")

    def __init__(self, factory: Any, f: Any, args: Any, options: dict[str, Any]) -> None:
        options = {name: kept(value) for name, value in options.items()}
        self._operator = factory(f, *args, **options)
        self._factory, self._f, self._args, self._options = factory, f, args, options
        self.__name__ = self.__qualname__ = factory.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (mode := recording_mode()) is None:
            return self._operator(*args, **kwargs)
        return record_or_run(
            mode,
            self._f,
            Parts(args).tensors,
            lambda: self._record(mode, args, kwargs),
            lambda: self._operator(*args, **kwargs),
        )

    def _record(self, mode: RecordingMode, args: Any, kwargs: Any) -> Any:
        name, positional, options = self.__name__, self._args, dict(self._options)
        argnums: Any = 0
        targets: list[Tensor] = []
        if name == "partials":
            signature = positional[0] if positional else options["signature"]
            argnums = range(signature.partition("->")[0].count(",") + 1)
        elif options.get("wrt") is not None:
            options["wrt"] = with_parameters(options["wrt"])
            argnums, targets = (), Parts([options["wrt"]]).tensors
        elif name in ("grad", "value_and_grad"):
            argnums = positional[0] if positional else options.get("argnums", 0)
        f, chosen, renumbered = _chosen(self._f, args, kwargs, argnums)
        if name in ("grad", "value_and_grad") and not targets:
            positional, options["argnums"] = (), renumbered
        captured = _captured(mode, f, chosen, targets=targets)
        operands = Constant(self._factory), *_frozen((positional, options)), chosen
        return note_with_body(mode, _call_factory, captured, operands, targets)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._operator)

    def __reduce__(self) -> Any:
        public = getattr(sys.modules["gradgrad"], self.__name__)  # The name that a pickle stores.
        return _rebuilt, (public, self._f, self._args, self._options)


def _rebuilt(factory: Any, f: Any, args: Any, options: dict[str, Any]) -> Any:
    return factory(f, *args, **options)


def _public(wrapper: Any, module: str) -> Any:
    wrapper.__module__ = module  # Where a pickle looks for it.
    return wrapper


def factory(factory: Callable[Options, Any]) -> Callable[Options, Callable[..., Any]]:
    """For an operator that turns a function into a function."""

    @wraps(factory)
    def make(f: Any, *args: Any, **options: Any) -> Differentiated:
        return Differentiated(factory, f, args, options)

    return _public(make, "gradgrad")


def _call_operator(f: Any, operator: Any, first: Any, rest: Any, frozen: Any, tensors: Any) -> Any:
    positional, named = _thawed(frozen, tensors)
    return operator(f, first, *rest, *positional, **named)


def operator(
    operator: Callable[Options, Result], module: str, *, spreads: bool = False
) -> Callable[Options, Result]:
    """For `operator(f, x, ...)`, which calls `f(x)`, or with `spreads`, `f(*x)`."""

    @wraps(operator)
    def call(*args: Any, **options: Any) -> Any:
        if (mode := recording_mode()) is None:
            return operator(*args, **options)
        named = dict(options)
        names = operator.__code__.co_varnames[len(args) : 2]
        if not all(name in named for name in names):
            return operator(*args, **options)
        f, x, *rest = (*args, *map(named.pop, names))

        def record() -> Any:
            if not callable(f) or (spreads and not isinstance(x, tuple | list)):
                raise CannotWait(Untraceable("gives an operator bad arguments"))
            captured = _captured(mode, f, x if spreads else [x])
            operands = Constant(operator), x, (), *_frozen((rest, named))
            return note_with_body(mode, _call_operator, captured, operands)

        tensors = Parts((args, options)).tensors
        return record_or_run(mode, f, tensors, record, lambda: operator(*args, **options))

    return _public(call, module)


def _primal(f: Any, operator: Any, primals: Any, options: Any) -> Any:
    output, _, *aux = operator(f, *primals, **options)
    return output, aux


def _pulled(f: Any, operator: Any, primals: Any, options: Any, seeds: Any, how: Any) -> Any:
    return operator(f, *primals, **options)[1](seeds, **how)


def _vjp(operator: Any, f: Any, primals: Any, options: dict[str, Any]) -> Any:
    """The pullback is another noted call, which evaluates the body again."""
    if (mode := recording_mode()) is None:
        return operator(f, *primals, **options)

    def record() -> Any:
        named, g, chosen = dict(options), f, primals
        if (argnums := named.get("argnums")) is not None:
            g, chosen, renumbered = _chosen(f, primals, {}, argnums)
            named["argnums"] = Constant(renumbered)
        captured = _captured(mode, g, chosen)
        # A later write to a primal must not reach the pullback.
        parts = Parts(chosen)
        copies = [bound(mode, Tensor.clone, x) for x in parts.tensors]
        operands = Constant(operator), filled(parts.template, copies, parts.numbers), named
        output, aux = note_with_body(mode, _primal, captured, operands)

        def pull(seeds: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
            rest = seeds, {"create_graph": create_graph}
            if recording_mode() is mode:
                try:
                    return note_with_body(mode, _pulled, captured, (*operands, *rest))
                except CannotWait:
                    pass
            free = [mode.recorder.standing_for(slot) for slot in captured.free]
            with eagerly():
                body, plain = captured.body.function(free, captured.numbers), Parts(operands)
                given = *filled(plain.template, plain.tensors, plain.numbers), *rest
                return _pulled(body, *given)

        return output, pull, *aux

    tensors = Parts(primals).tensors
    return record_or_run(mode, f, tensors, record, lambda: operator(f, *primals, **options))


@wraps(vjp)
def recorded_vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    return _vjp(vjp, f, primals, {"has_aux": has_aux})


_public(recorded_vjp, "gradgrad")


@wraps(stop_gradient)
def recorded_stop_gradient(tree: Tree) -> Tree:
    constants = stop_gradient(tree)
    if (mode := recording_mode()) is not None:
        for nesting in mode.recorder.nestings:
            nesting.leaves.derive(tensors_in(constants), ())
    return constants


_public(recorded_stop_gradient, "gradgrad")


class _Site(nn.Identity):
    """Stands for the module whose outputs the adversary moves."""


_site = _Site()


def _through_site(x: Tensor) -> Tensor:
    return _site(x.clone())


def _attack(loss: Any, at: Tensor | None, lengths: Any, frozen: Any, tensors: Any) -> Any:
    options = _thawed(frozen, tensors)
    return adversarial(loss, _site if at is None else at, **lengths, **options)


@wraps(adversarial)
def recorded_adversarial(loss: Any, at: Any, epsilon: Any, **options: Any) -> Any:
    if (mode := recording_mode()) is None:
        return adversarial(loss, at, epsilon, **options)

    def mark(module: nn.Module, args: Any, output: Any) -> Any:
        tensors, rebuild = split_tensors(output)
        first = next((i for i, y in enumerate(tensors) if y.is_floating_point()), None)
        if first is None or recording_mode() is not mode or len(mode.recorder.nestings) != depth:
            mode.recorder.obstruct(Untraceable("calls `at` where it cannot be recorded"))
            return output
        tensors[first] = bound(mode, _through_site, tensors[first])
        outputs.append(tensors[first])
        return rebuild(tensors)

    def record() -> Any:
        if not callable(loss) or not isinstance(at, Tensor | nn.Module):
            raise CannotWait(Untraceable("gives an operator bad arguments"))
        with torch.enable_grad():
            if isinstance(at, Tensor):
                captured = capture(mode, loss, [], exact=False, may_write=True)
            else:
                with at.register_forward_hook(mark):
                    captured = capture(mode, loss, [], exact=False, may_write=True)
        moved = at if isinstance(at, Tensor) else None
        _stop_at_new_leaves(captured, outputs if moved is None else [moved])
        operands = moved, {"epsilon": epsilon}, *_frozen(options)
        return note_with_body(mode, _attack, captured, operands)

    outputs: list[Tensor] = []
    depth, tensors = len(mode.recorder.nestings) + 1, Parts([at]).tensors
    run = lambda: adversarial(loss, at, epsilon, **options)  # noqa: E731
    return record_or_run(mode, loss, tensors, record, run)


_public(recorded_adversarial, "gradgrad.losses")


def wrap_vjp(original: Any) -> Any:
    return lambda f, *primals, **options: _vjp(transforms.VJP, f, primals, options)


def _func_grad(f: Any, argnums: Any, has_aux: bool, args: Any) -> Any:
    return transforms.GRAD(f, argnums, has_aux, tuple(args), {})


def wrap_grad(original: Any) -> Any:
    def grad_and_value(f: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
        if (mode := recording_mode()) is None:
            return original(f, argnums, has_aux, args, kwargs)

        def record() -> Any:
            g, chosen, renumbered = _chosen(f, args, kwargs, argnums)
            operands = Constant(renumbered), has_aux, chosen
            return note_with_body(mode, _func_grad, _captured(mode, g, chosen), operands)

        run = lambda: original(f, argnums, has_aux, args, kwargs)  # noqa: E731
        return record_or_run(mode, f, Parts((args, kwargs)).tensors, record, run)

    return grad_and_value


def _func_jvp(f: Any, primals: Any, tangents: Any, argnums: Any, options: Any) -> Any:
    return transforms.JVP(f, tuple(primals), tangents, argnums, **options)


def wrap_jvp(original: Any) -> Any:
    def jvp(f: Any, primals: Any, tangents: Any, argnums: Any, **options: Any) -> Any:
        if (mode := recording_mode()) is None:
            return original(f, primals, tangents, argnums, **options)

        def record() -> Any:
            if not isinstance(primals, tuple):
                raise CannotWait(Untraceable("gives an operator bad arguments"))
            chosen: Any
            g, chosen, renumbered = f, primals, None
            if argnums is not None:
                g, chosen, renumbered = _chosen(f, primals, {}, argnums)
            captured = _captured(mode, g, chosen, lambda i, x: bound(mode, Tensor.clone, x))
            if (
                captured.nesting.asks_history
            ):  # It may be about to hook a tensor that has a tangent.
                raise CannotWait(Untraceable("asks for a tensor's history in forward mode"))
            operands = chosen, tangents, Constant(renumbered), options
            return note_with_body(mode, _func_jvp, captured, operands)

        run = lambda: original(f, primals, tangents, argnums, **options)  # noqa: E731
        return record_or_run(mode, f, Parts((primals, tangents)).tensors, record, run)

    return jvp


def first_slice(x: Tensor, axis: int) -> Tensor:
    return x.select(axis, 0).clone()


def _vmap(f: Any, axes: tuple[int, ...], frozen: Any, tensors: list[Tensor]) -> Any:
    # The tracer takes a second to import.
    from gradgrad._scan.mapping import chunked_vmap

    out_dims, randomness, chunk_size = _thawed(frozen, ())
    return chunked_vmap(f, tensors, axes, out_dims, randomness, chunk_size)


def wrap_vmap(original: Any) -> Any:
    def vmap(f: Any, in_dims: Any, *rest: Any, **kwargs: Any) -> Any:
        if (mode := recording_mode()) is None:
            return original(f, in_dims, *rest, **kwargs)
        options, args = rest[:3], rest[3:]

        def record() -> Any:
            axes, leaves, rebuild = transforms.batched_leaves(f, in_dims, args)
            mapped = [i for i, axis in enumerate(axes) if axis is not None]

            def of_mapped(*slices: Tensor) -> Any:
                changed = dict(zip(mapped, slices, strict=True))
                return f(*rebuild([changed.get(i, x) for i, x in enumerate(leaves)]), **kwargs)

            tensors, given = [leaves[i] for i in mapped], tuple(axes[i] for i in mapped)
            noise = Noise()
            captured = _captured(
                mode,
                of_mapped,
                tensors,
                lambda i, x: bound(mode, first_slice, x, given[i]),
                noise=noise,
            )
            if noise.draws and options[1] != "same":
                raise CannotWait(Untraceable("draws at random inside vmap"))
            operands = Constant(given), _frozen(options)[0], tensors
            return note_with_body(mode, _vmap, captured, operands)

        run = lambda: original(f, in_dims, *rest, **kwargs)  # noqa: E731
        return record_or_run(mode, f, Parts((args, kwargs)).tensors, record, run)

    return vmap
