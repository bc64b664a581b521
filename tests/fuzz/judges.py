"""Each judge takes a seed, tries one random program, and says what it could conclude.

`python -m tests.fuzz.judges JUDGE FIRST COUNT` runs many and prints the counts.
"""

import contextlib
import io
import random
import sys
import warnings
from collections import Counter
from dataclasses import replace

import torch

import gradgrad as gg
from gradgrad._diagnose.script import check_script
from tests.fuzz.programs import (
    ANY_FUNCTION,
    LAYER,
    NESTED,
    RESIDUALS,
    ROW_BY_ROW,
    WITH_CONSTANTS,
    random_program,
)
from tests.oracles import slope

ROWS = [2, 3, 4, 7, 16, 17, 33, 67, 259]
# The programs' terms are near 1. Where they cancel, their rounding is all that is left.
SMALLEST_SCALE = 1e-3
# Random code does hold such things, and `check` is right to point them out.
MATTERS_OF_INTENT = ("broadcast", "vanishing_derivative", "rows_coupled")


@contextlib.contextmanager
def showing(program):
    try:
        yield
    except Exception as error:
        error.add_note(f"{program.columns} columns, width {program.width}\n{program.source}")
        raise


def total(values):
    """One number that each entry has its own share in."""
    return sum(
        ((y + 0.3).sin().flatten() * torch.arange(1, y.numel() + 1).double().cos()).sum()
        for y in values
    )


def with_gradients(loss, tensors):
    if not loss.requires_grad:
        return [loss, *map(torch.zeros_like, tensors)]
    return [loss.detach(), *torch.autograd.grad(loss, tensors, materialize_grads=True)]


def distance(got, want):
    """The largest difference, relative to the largest entry. Where `want` is NaN, anything goes."""
    assert got.shape == want.shape
    got, want = got[want.isfinite()], want[want.isfinite()]
    gaps = (got - want).abs().nan_to_num(torch.inf)
    return (gaps.max() / (SMALLEST_SCALE + want.abs().max())).item() if want.numel() else 0.0


def in_layout(x, layout):
    """`x`, or for "repeated" its first row again and again, laid out in memory another way."""
    x = x.detach()
    if layout == "columns":
        x = x.T.contiguous().T
    elif layout == "gaps":
        x = x.new_full((2 * len(x), x.shape[1] + 1), torch.nan)[::2, 1:].copy_(x)
    elif layout == "repeated" and len(x):
        x = x[:1].expand_as(x)
    return x.requires_grad_()


def compiled(seed, backend="auto"):
    """A compiled loss and its gradients against eager mode's, as sizes and layouts change."""
    chance = random.Random(seed)
    program = random_program(chance, WITH_CONSTANTS)
    f, dtype = program.function(), chance.choice([torch.float32, torch.float64])

    def loss(*arguments):
        return total(f(*arguments))

    fast, plain, verdict = gg.compile(loss, backend=backend), gg.higher_order()(loss), "right"
    for rows in (*chance.sample(ROWS, 2), chance.choice([0, 1, 2])):
        layout = chance.choice(["rows", "columns", "gaps", "repeated"])

        def run(function, dtype, nudge=0.0, rows=rows, layout=layout):
            x, i, *weights = program.arguments(rows, seed, dtype)
            x, *weights = (t * (1 + nudge * torch.randn_like(t)) for t in (x, *weights))
            x, weights = in_layout(x, layout), [w.detach().requires_grad_() for w in weights]
            return with_gradients(function(x, i, *weights), [x, *weights])

        try:
            want = run(plain, torch.float64)
        except (RuntimeError, IndexError, ValueError):
            continue  # The program is not valid for so few rows.
        with showing(program):
            errors = list(map(distance, run(fast, dtype), want))
            if max(errors) > (1e-9 if dtype == torch.float64 else 2e-4):
                # Only a loss that rounding moves as much in eager mode is excused.
                rough = run(plain, dtype), run(plain, torch.float64, 4 * torch.finfo(dtype).eps)
                noise = max(max(map(distance, other, want)) for other in rough)
                assert max(errors) < 30 * noise, f"{rows} rows, {layout}, {dtype}: {errors}"
                verdict = "ill-conditioned"
    return verdict


def rewritten(seed, backend="auto"):
    """Nested gradients that the compiler may take in Taylor mode, against eager reverse mode."""
    chance = random.Random(seed)
    body = chance.choices([*ROW_BY_ROW[:-1], *WITH_CONSTANTS[5:9]], k=chance.randint(0, 2))
    first = [LAYER, *body, LAYER, *[NESTED] * chance.randint(2, 3)]
    program = random_program(chance, RESIDUALS, first=first)
    f = program.function()

    def loss(*arguments):
        return total(f(*arguments))

    def run(function, rows, nudge=0.0):
        x, i, *weights = program.arguments(rows, seed)
        x, *weights = (t.detach().mul(1 + nudge).requires_grad_() for t in (x, *weights))
        value = function(x, i, *weights)
        wanted = [x, *weights] if value.requires_grad else []
        return [value.detach(), *(wanted and torch.autograd.grad(value, wanted, allow_unused=True))]

    def error(got, want):
        assert [g is None for g in got] == [w is None for w in want], "other gradients are None"
        return max(distance(g, w) for g, w in zip(got, want, strict=True) if w is not None)

    fast, plain, verdict = gg.compile(loss, backend=backend), gg.higher_order()(loss), "right"
    with showing(program):
        if "Taylor" not in fast.explain(*program.arguments(5, seed)):
            return "kept"
        for rows in (5, 11, chance.choice([1, 2, program.columns, program.width])):
            try:
                want = run(plain, rows)
            except (RuntimeError, IndexError, ValueError):
                continue  # The program is not valid for so few rows.
            if (found := error(run(fast, rows), want)) > 1e-9:
                assert found < 30 * error(run(plain, rows, 1e-15), want), f"{rows} rows: {found}"
                verdict = "ill-conditioned"
    return verdict


def inductor(seed):
    """Both kinds of compiled loss, on the back end that a GPU gets."""
    return (rewritten if seed % 2 else compiled)(seed, "inductor")


def is_slope(got, curve):
    """Asserts that `got` is the slope of `curve` at 0. False if differences cannot tell."""
    if distance(got, coarse := slope(curve, 1e-4)) < 1e-7:
        return True
    fine = slope(curve, 1e-6)
    error = distance(got, fine)
    # At a kink, or in a steep place, the two steps do not agree with one another.
    assert error < 1e-6 or distance(coarse, fine) > error / 10, f"off by {error:.1e}"
    return error < 1e-6


def taylor(seed):
    """Each order of `taylor` is the slope of the one below, down to the plain function."""
    chance = random.Random(seed)
    rows, order = chance.choice([1, 2, 3, 6]), chance.choice([1, 2, 2, 3])
    program = random_program(chance, ANY_FUNCTION, rows=[rows])
    f, (x, i, w, *rest) = program.function(), program.arguments(rows, seed)
    x, v, u = (
        in_layout(x, chance.choice(["rows", "columns", "gaps"])),
        *map(torch.randn_like, (x, w)),
    )

    def g(x, w=w):
        return total(f(x, i, w, *rest))

    def lower(step):
        """Orders 0 to `order - 1`, further along the line."""
        moved = x + step * v
        return torch.stack(
            gg.taylor(g, moved, v, order - 1) if order > 1 else [gg.higher_order()(g)(moved)]
        )

    with showing(program):
        jet = gg.taylor(g, x, v, order)
        is_right = is_slope(torch.stack(jet[1:]), lower)
        if seed % 4 == 0:
            gradient = with_gradients(jet[-1], [w])[1]
            is_right &= is_slope(
                (gradient * u).sum(),
                lambda s: gg.taylor(lambda x: g(x, w + s * u), x, v, order)[-1],
            )
    return "right" if is_right else "ill-conditioned"


def pointwise(seed):
    """The Jacobian and the Hessian against differences, and the other operators against those."""
    chance = random.Random(seed)
    rows = chance.choice([0, 1, 2, 5])
    program = random_program(chance, ROW_BY_ROW)
    f, (x, *rest) = program.function(), program.arguments(rows, seed)
    v, letters = torch.randn_like(x), "xyzt"[: program.columns]

    @gg.higher_order()
    def field(x):
        return torch.stack([(y + 0.3).sin().sum(1) for y in f(x, *rest)], 1)

    with showing(program):
        slopes, curvatures = gg.jacobian(field)(x), gg.hessian(field)(x)
        is_right = is_slope(torch.einsum("noi,ni->no", slopes, v), lambda s: field(x + s * v))
        is_right &= is_slope(
            torch.einsum("noij,nj->noi", curvatures, v), lambda s: gg.jacobian(field)(x + s * v)
        )
        trace = curvatures.diagonal(0, 2, 3).sum(2)
        assert distance(gg.laplacian(field)(x), trace) < 1e-9
        terms = f"u_x, u_{letters[-1]} - 0.5 u_x{letters[-1]}"
        first, mixed = gg.partials(field, f"{' '.join(letters)} -> u", terms)(x)
        assert distance(first, slopes[..., 0]) < 1e-9
        assert distance(mixed, slopes[..., -1] - 0.5 * curvatures[..., 0, -1]) < 1e-9
    return "right" if is_right else "ill-conditioned"


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def through_numpy(y):
    return torch.from_numpy(y.detach().numpy().copy())


def rewrapped(y):
    return torch.tensor(list(y.flatten()), dtype=y.dtype).reshape(y.shape)


def kinds_found(f, arguments, as_script):
    x, i, *weights = arguments
    weights = [torch.nn.Parameter(w.detach()) for w in weights]

    @gg.higher_order()
    def loss():
        return total(f(x, i, *weights)) + weights[0].sum()

    if as_script:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            check_script(lambda: loss().backward())
        text = printed.getvalue()
    else:
        text = str(gg.check(loss))
    kinds = {
        line.split()[0] for line in text.splitlines() if " at " in line and "_" in line.split()[0]
    }
    return kinds.difference(MATTERS_OF_INTENT), text


def check(seed):
    """No fault in a sound loss, and one where a cut is planted that changes the gradient."""
    chance = random.Random(seed)
    rows, as_script = chance.choice([1, 2, 5]), seed % 3 == 0
    program = random_program(chance, WITH_CONSTANTS, rows=[rows])
    arguments = program.arguments(rows, seed, chance.choice([torch.float32, torch.float64]))

    def gradients(f):
        x, i, *weights = program.arguments(rows, seed)
        with gg.higher_order():
            found = with_gradients(total(f(x, i, *weights)), weights)
        return torch.cat([gradient.flatten() for gradient in found[1:]])

    with showing(program):
        sound = gradients(program.function())
        if not sound.isfinite().all():
            return "not finite"
        kinds, text = kinds_found(program.function(), arguments, as_script)
        assert not kinds, text

    place, cut = (
        chance.randrange(len(program.lines)),
        chance.choice([Halved.apply, through_numpy, rewrapped]),
    )
    lines = [
        *program.lines[: place + 1],
        f"v{place} = (v{place} + cut(v{place})) / 2",
        *program.lines[place + 1 :],
    ]
    broken = replace(program, lines=lines)
    with showing(broken):
        if distance(gradients(broken.function(cut=cut)), sound) < 1e-2:
            return "quiet"
        kinds, text = kinds_found(broken.function(cut=cut), arguments, as_script)
        assert kinds, f"{cut.__name__}: {text}"
    return "quiet, and found a cut"


JUDGES = {
    judge.__name__: judge for judge in (compiled, rewritten, inductor, taylor, pointwise, check)
}


def verdict(judge, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "gradgrad could not make native code")
        warnings.filterwarnings("error", "gradgrad could not compile with Inductor")
        return JUDGES[judge](seed)


def main(judge, first, count):
    counts = Counter()
    for seed in range(int(first), int(first) + int(count)):
        try:
            counts[verdict(judge, seed)] += 1
        except Exception as error:
            counts["FAILED"] += 1
            print(
                f"{judge} {seed}: {error!r:.900}",
                *getattr(error, "__notes__", ()),
                sep="\n",
                flush=True,
            )
    print(judge, first, count, dict(counts), flush=True)
    return counts["FAILED"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
