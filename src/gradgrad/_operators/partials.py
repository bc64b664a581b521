"""`partials`: the terms of a differential equation, by name, from one pass."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._operators.arguments import complaint, require_callable, require_field, require_real
from gradgrad._operators.evaluation import Evaluated, differentiate, zero_derivative
from gradgrad._operators.notation import Signature, Term, parse_signature, parse_terms
from gradgrad._taylor import ChannelPlan, Jet, plan_channels, weighted_sum
from gradgrad._torch.nodes import traced_size


def partials(
    f: Callable[..., Any], signature: str, terms: str | Sequence[str]
) -> Callable[..., tuple[Tensor, ...]]:
    """A function that gives a tensor for each of `terms`, such as `"u, u_x, u_t - 0.01 u_xx"`.

    In `signature`, `"x t -> u"` names the columns of one input and `"x, t -> u"` names separate
    inputs. Several output names stand for the columns of the output. A sum written as one term
    costs less than its parts asked for separately.
    """
    require_callable("partials", f)
    if isinstance(terms, list | tuple) and all(isinstance(term, str) for term in terms):
        terms = ", ".join(terms)
    if not isinstance(signature, str) or not isinstance(terms, str):
        example = 'gg.partials(model, "x t -> u", "u_t, u_xx")'
        raise TypeError(complaint("partials", f"signature and terms are strings, as in {example}"))
    request = _request(signature, terms)
    count = len(request.signature.inputs)

    def partials(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if len(args) < count:
            problem = f"{signature!r} names {count} input tensors, but the call gave {len(args)}"
            raise TypeError(complaint("partials", f"{problem}; columns are named without commas"))
        for letters, x in zip(request.signature.inputs, args, strict=False):
            _check_input(letters, x)
        extra = args[count:]
        return differentiate(
            "partials", lambda *xs: f(*xs, *extra, **kwargs), args[:count], request.derive
        )

    return partials


class _Route(NamedTuple):
    """Terms as sums over fields: the outputs, then the gradient of each output in `pulled`."""

    pulled: list[int]
    plan: ChannelPlan
    recipes: list[list[tuple[float, int, int | None]]]  # weight, field, channel (None: the value)

    @property
    def cost(self) -> int:
        """The number of passes through the model."""
        return (1 + len(self.pulled)) * (1 + len(self.plan.channels.orders))


class _AskedTerms(NamedTuple):
    signature: Signature
    forward: _Route
    reverse_first: _Route | None  # only if it is cheaper

    def derive(self, at: Evaluated) -> tuple[Tensor, ...]:
        names = self.signature.outputs
        ys = _check_outputs(names, at.output)
        # The views that `split` gives could not be written to.
        fields = [ys[0][..., i : i + 1] for i in range(len(names))] if names[len(ys) :] else [*ys]
        one_to_one = self._check_rows(at, ys, fields)
        route = self.reverse_first if self.reverse_first and one_to_one else self.forward
        first = at.intermediate() if route.plan.channels.orders else at
        for output in route.pulled:
            fields += self._gradient(first, fields[output])

        read = sorted(
            {field for recipe in route.recipes for _, field, c in recipe if c is not None}
        )
        jets: dict[int, Jet] = {}
        if read:
            found = at.forward(
                route.plan.channels, self._seeds(route, at), [fields[i] for i in read]
            )
            jets = dict(zip(read, found, strict=True))

        def total(recipe: list[tuple[float, int, int | None]]) -> Tensor:
            parts = [(w, fields[i] if c is None else jets[i].get(c)) for w, i, c in recipe]
            present = [(weight, part) for weight, part in parts if weight and part is not None]
            if not present:
                return zero_derivative(fields[recipe[0][1]])
            return weighted_sum(present).contiguous()

        results: list[Tensor] = []
        for result in map(total, route.recipes):
            results.append(result.clone() if any(result is r for r in results) else result)
        return tuple(results)

    def _check_rows(self, at: Evaluated, ys: list[Tensor], fields: list[Tensor]) -> bool:
        """Refuse mixed points. True if each output is one number a point, as reverse mode needs."""
        one_to_one = True
        for index, x in enumerate(at.inputs):
            points = [traced_size(size) for size in x.shape[: max(x.dim() - 1, 1)]]
            for y in ys:
                for axis in range(len(points)):
                    one_to_one &= at.rows.refuse_mixing(y, index=index, axis=axis, anywhere=True)
            shapes = ([traced_size(size) for size in field.shape] for field in fields)
            one_to_one &= all(shape in (points, [*points, 1]) for shape in shapes)
        return one_to_one

    def _gradient(self, at: Evaluated, y: Tensor) -> list[Tensor]:
        """The derivative of `y` by each letter."""
        slopes = []
        gradients = at.reverse(y, y.new_ones(()).expand(y.shape))
        for letters, gradient in zip(self.signature.inputs, gradients, strict=True):
            if gradient is None:
                slopes += [zero_derivative(y)] * len(letters)
            else:
                columns = (
                    [gradient[..., v] for v in range(len(letters))] if letters[1:] else [gradient]
                )
                slopes += [column.reshape(y.shape).to(y.dtype) for column in columns]
        return slopes

    def _seeds(self, route: _Route, at: Evaluated) -> list[Jet]:
        seeds, first = [], 0
        for letters, x in zip(self.signature.inputs, at.inputs, strict=True):
            seed = {}
            for c, weights in enumerate(route.plan.seeds):
                direction: Any = [weights.get(first + v, 0.0) for v in range(len(letters))]
                if any(direction):
                    for _ in range(x.dim() - 1):
                        direction = [direction]
                    seed[c] = torch.tensor(direction, dtype=x.dtype, device=x.device)
            seeds.append(seed)
            first += len(letters)
        return seeds


@lru_cache(maxsize=256)
def _request(signature_text: str, terms_text: str) -> _AskedTerms:
    signature = parse_signature(signature_text)
    terms = parse_terms(terms_text, signature)
    try:
        forward = _route(terms, [])
    except ValueError as error:
        raise ValueError(complaint("partials", str(error))) from None
    try:
        reverse_first = _route(*_on_gradients(terms, signature))
    except ValueError:
        return _AskedTerms(signature, forward, None)
    # At equal cost, a plain backward pass has the least overhead.
    cheaper = reverse_first.cost < forward.cost + (not reverse_first.plan.channels.orders)
    return _AskedTerms(signature, forward, reverse_first if cheaper else None)


def _route(terms: list[Term], pulled: list[int]) -> _Route:
    plan = plan_channels([operator for term in terms for operator in term.values()])
    channel_weights = iter(plan.recipes)
    recipes = []
    for term in terms:
        recipe: list[tuple[float, int, int | None]] = []
        for field, operator in term.items():
            value = sum(weight for monomial, weight in operator.items() if not any(monomial))
            recipe.append((float(value), field, None))
            recipe += [(weight, field, c) for c, weight in next(channel_weights).items()]
        recipes.append(recipe)
    return _Route(pulled, plan, recipes)


def _on_gradients(terms: list[Term], signature: Signature) -> tuple[list[Term], list[int]]:
    """The terms, with reverse mode taking one letter off each derivative: the least used one."""
    derivatives = [(o, m) for term in terms for o in term for m in term[o] if any(m)]
    pulled = sorted({output for output, _ in derivatives})
    uses = Counter(
        v for _, m in derivatives if sum(m) > 1 for v, n in enumerate(m) for _ in range(n)
    )
    outputs, letters = len(signature.outputs), len(signature.letters)
    rewritten: list[Term] = []
    for term in terms:
        rewritten.append({})
        for output, operator in term.items():
            for monomial, weight in operator.items():
                field, rest = output, monomial
                if any(monomial):
                    v = min((v for v, count in enumerate(monomial) if count), key=uses.__getitem__)
                    field = outputs + pulled.index(output) * letters + v
                    rest = (*monomial[:v], monomial[v] - 1, *monomial[v + 1 :])
                rewritten[-1].setdefault(field, {})[rest] = weight
    return rewritten, pulled


def _check_input(letters: tuple[str, ...], x: Any) -> None:
    named = " ".join(letters)
    require_real("partials", f"the input {named!r}", x)
    if (x.dim() == 1 and len(letters) == 1) or (x.dim() > 1 and x.shape[-1] == len(letters)):
        return
    problem = (
        f"{named!r} names {len(letters)} column{'s' if letters[1:] else ''}, so its tensor must be "
        f"a batch of shape (N, {len(letters)}), not {tuple(x.shape)}"
    )
    raise ValueError(complaint("partials", problem))


def _check_outputs(names: tuple[str, ...], output: Any) -> list[Tensor]:
    """The output, or the outputs if `f` gave a tensor for each name."""
    if isinstance(output, tuple | list) and len(output) == len(names):
        return [require_field("partials", "each output of f", y) for y in output]
    y = require_field("partials", "the output of f", output)
    if names[1:] and (y.dim() < 2 or y.shape[-1] != len(names)):
        problem = (
            f"{' '.join(names)!r} names {len(names)} outputs, so the output of f must have shape "
            f"(N, {len(names)}), not {tuple(y.shape)}"
        )
        raise ValueError(complaint("partials", problem))
    return [y]
