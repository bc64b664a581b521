"""Random functions of points `x` and weights, as source text, so that a failure can be read."""

import linecache
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F


def templates(text):
    return [template.strip() for line in text.strip().splitlines() for template in line.split("|")]


# A and B are earlier values, D and E axes, K and J small integers, and S a slice.
SMOOTH = templates("""
    A.tanh() | A.sin() | A.cos() | A.sigmoid() | A.erf() | A.atan() | A.asinh() | F.silu(A)
    F.softplus(A, beta=1.5) | F.gelu(A) | F.gelu(A, approximate="tanh") | F.mish(A)
    F.logsigmoid(A)
    (-A.square()).exp() | A.square().log1p() | (A * A + 0.7).sqrt() | (A**2 + 1).rsqrt() | A**3 / 4
    (A.cos() + 1.6) ** -0.7 | 3 / (A.sin() + 2) | 1.5 ** A.sin() | A.sin().expm1() | A.cos().sinh()
    2 - A | A / 3 | 0 * A | A.clone().mul_(0.8).sub_(1) | A.sinc() | A * A.shape[-1] / 4
""")
KINKED = templates("""
    (A - 0.031).relu() | (A + 0.043).abs() | A.clamp(-0.57, 0.39) | F.elu(A - 0.021)
    F.leaky_relu(A + 0.037) | torch.maximum(A, B - 0.029) | torch.where(B > 0.123, A, A * B)
    A.masked_fill(B < -0.211, 0.4) | A * (B > 0.077)
""")
PAIRS = templates("""
    A + B | A - B | A * B | A * B | A / (B * B + 1) | A.sub(B, alpha=1.5) | A.lerp(B, 0.8)
    A.atan2(B.square() + 1) | A.addcmul(B, A, value=-0.4) | (A.cos() + 2) ** B.sin()
    torch.logaddexp(A, B) | B.expand_as(A) | A.clone().mul_(B)
""")
WITHIN_ROWS = templates("""
    A @ w | A @ w.T | A @ m | F.linear(A, m, b) | torch.addmm(b, A, w, beta=-1, alpha=0.5) | A * s
    A.sum(1, keepdim=True) | A.mean(1, keepdim=True) | A.softmax(1) | A.log_softmax(1) | A.cumsum(1)
    A.logsumexp(1, keepdim=True) | F.layer_norm(A, A.shape[1:], eps=0.2) | A.flip(1) | A.roll(K, 1)
    A[:, S] | torch.cat([A, B], 1) | F.pad(A, (K, J), value=0.3) | A[:, [0, -1, 0]] | A.repeat(1, 2)
    (A[:, :, None] * B[:, None]).sum(1) | torch.stack([A, B], 1).prod(1)
    A.var(1, correction=0, keepdim=True)
    (A.sin() + 2).norm(dim=1, keepdim=True) | replaced(A, (slice(None), K), B[:, 0])
""")
ACROSS_ROWS = templates("""
    A @ B | A.mT @ B | A @ B.mT | A @ b | A.sum(D) | A.mean(D, keepdim=True) | A.sum()
    A.softmax(D)
    A.logsumexp(D) | A.cumsum(D) | A - A.mean(0) | torch.einsum("ni,nj->nij", A, B) | A.outer(B)
    torch.einsum("nij,nj->ni", A, B) | A.unsqueeze(D) * B.unsqueeze(E)
    F.mse_loss(A, B.expand_as(A))
""")
LAYOUTS = templates("""
    A[S] | A[..., S] | A[K] | A[..., K] | A[1:] - A[:-1] | A[len(A) // 2 :] | A.transpose(D, E)
    A.flatten() | A.reshape(-1, A.shape[0]) | A.reshape(A.shape[::-1]) | A.unflatten(-1, (-1, 2))
    A.unsqueeze(D) | A.squeeze(D) | A.flip(D) | A.roll(K, D) | torch.cat([B, A], D) | A.triu()
    torch.stack([A, B], D) | A.chunk(2, D)[0] | A.unbind(-1)[-1] | A.repeat(2, 1)
    A.unfold(D, 2, 1)
    F.pad(A, (K, J)) | F.pad(A, (0, 0, K, J), value=-0.5) | A.diagonal(0, -1, -2)
    A.narrow(D, 1, 1)
    A.repeat_interleave(2, D) | replaced(A, K, 0.5) | replaced(A, slice(1, None), 2 * A[:-1])
    F.conv1d(A.T[None], m[:2, : A.shape[1], None].repeat(1, 1, 3), padding=1)[0].T
""")
INDEXING = templates("""
    A[i] | A[i - len(x)] | A[i, 0] | A[:, i] | A.index_select(0, i) | F.embedding(i, A)
    m[i % len(m)]
    A.index_add(0, i, B[i], alpha=0.5) | torch.zeros_like(A).index_add_(0, i, A[i.flip(0)])
    A.index_put((i,), B[i], accumulate=True) | A.gather(0, i[:, None].expand(-1, A.shape[1]))
    A.scatter_add(0, i[:, None].expand(-1, A.shape[1]), B.expand_as(A)[i])
    A.index_fill(0, i[:1], -0.5)
""")
DERIVATIVES = templates("d(A, x) | d(A.sin(), x) | d(A * A, x) | d(A.sin(), w) | d(A.cos(), v0)")
CONSTANTS = templates("A.detach() | A * B.detach() | x.amax(D) | A[x[:, 0] > 0.1].sum(0)")
LAYER = templates("F.linear(A, m, b).tanh() | A.sin() @ m[:, :2] | (A @ w).sin() | A @ m[:, :1]")
NESTED = templates("""
    d(A, x) | d(A[:, K], x) | d(A[:, :1], x) | d(A[:, 0], x)[:, :1] | d(A[:, -1], x)[:, -1:]
    d(A[:, K], x)[:, [J]] | d(A[:, K] * B[:, J], x) | d(A, x, B.expand_as(A))
    d(A[:, 0], x)[:, :1] + 0.3 * d(A[:, -1], x)[:, -1:] | d(A[:, K], v0) | d(A, x, attach=False)
""")
COLUMNS = templates("""
    A + B | A - B | A[:, [K]] + 2 * B[:, [J]] | A[:, S] | A.sum(1, keepdim=True) | -A / 3 | 1 - A
    A.mean(1, keepdim=True) | torch.cat([A, B], 1) | torch.stack([A, B], 1).sum(1) | A * s | A * B
    A.chunk(2, 1)[-1] | A[:, [0, -1, 0]] | A * torch.linspace(-1, 2, A.shape[1]).to(A) | A.detach()
    A + B.detach() | replaced(A, (slice(None), K), B[:, 0]) | A.clone().add_(B)
    A.T.sum(0)[:, None]
    (A[:, :, None] + B[:, None]).diagonal(0, 1, 2) | A.unbind(1)[K].view(-1, 1) | A - A.mean(0)
""")

ROW_BY_ROW = [SMOOTH, SMOOTH, KINKED, PAIRS, PAIRS, WITHIN_ROWS, WITHIN_ROWS, DERIVATIVES[:3]]
ANY_FUNCTION = [*ROW_BY_ROW[1:-1], ACROSS_ROWS, LAYOUTS, LAYOUTS, INDEXING, *[DERIVATIVES] * 2]
WITH_CONSTANTS = [*ANY_FUNCTION, CONSTANTS]
RESIDUALS = [SMOOTH, KINKED, PAIRS, WITHIN_ROWS, LAYOUTS, *[NESTED] * 6, *[COLUMNS] * 5]

SLICES = ["1:", ":-1", "::2", "1::2", ":1", "-1:", "1:3", "-2:", "2:2", ":50", "1:-1", "1:8:3"]
HIGHEST_ORDER = 3


def replaced(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def d(y, x, seed=None, attach=True):
    if not (y.requires_grad and x.requires_grad):
        return torch.zeros_like(x)
    options = {"create_graph": attach, "retain_graph": True, "materialize_grads": True}
    return torch.autograd.grad(y.sum() if seed is None else y, x, seed, **options)[0]


HELPERS = {"torch": torch, "F": F, "replaced": replaced, "d": d}


@dataclass
class Program:
    """`f(x, i, w, m, b, s)`, where `i` indexes the rows of `x`, gives the values `results`."""

    columns: int
    width: int
    lines: list[str]
    results: list[str]

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "def f(x, i, w, m, b, s):\n" + "".join(f"    {line}\n" for line in body)

    def function(self, **names):
        scope, file = HELPERS | names, "random_program.py"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), scope)
        return scope["f"]

    def arguments(self, rows, seed, dtype=torch.float64):
        """The values are float32 numbers, so that every dtype has the same ones."""
        generator = torch.Generator().manual_seed(seed)
        shapes = (
            (rows, self.columns),
            (self.columns, self.width),
            (self.width,) * 2,
            (self.width,),
            (),
        )
        x, *weights = (
            (torch.randn(shape, generator=generator) * scale).to(dtype).requires_grad_()
            for shape, scale in zip(shapes, (1, 0.5, 0.3, 0.5, 1), strict=True)
        )
        # The index depends on the rows alone, so that a program that ran once will run again.
        generator.manual_seed(rows)
        return x, torch.randint(max(rows, 1), (rows and rows + 3,), generator=generator), *weights


def random_program(chance: random.Random, families, rows=(5, 11), first=()) -> Program:
    """Each line is kept if it runs, and gives modest values, at each number of `rows`.

    The lines after the opening one come from each of `first` in turn, and then from `families`.
    """
    program = Program(chance.choice([1, 2, 3, 4]), chance.choice([1, 2, 3, 5, 8, 17]), [], [])
    names = "x", "i", "w", "m", "b", "s"
    scopes = [HELPERS | dict(zip(names, program.arguments(n, 0), strict=True)) for n in rows]
    orders, unread = {"x": 0}, {}

    def append(template, a, b):
        text = template
        integers = [-2, -1, 0, 1, 2]
        for letter, options in zip(
            "ABDEKJS", ([a], [b], [0, 1, -1], [0, 1, -1], integers, integers, SLICES), strict=True
        ):
            text = letter_replaced(text, letter, str(chance.choice(options)))
        order = max(orders[a], orders[b] if "B" in template else 0) + template.startswith("d(")
        try:
            values = [eval(text, scope) for scope in scopes]
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            return False
        if order > HIGHEST_ORDER or not all(map(is_modest, values)):
            return False
        name = f"v{len(program.lines)}"
        for scope, value in zip(scopes, values, strict=True):
            scope[name] = value
        for read in (a, b) if "B" in template else (a,):
            unread.pop(read, None)
        orders[name], unread[name] = order, None
        program.lines.append(f"{name} = {text}")
        return True

    append(chance.choice(["(A @ w + b).tanh()", "A @ w", "(A * s).sin()"]), "x", "x")
    for place in range(len(first) + chance.randint(2, 9)):
        family = first[place] if place < len(first) else chance.choice(families)
        for _ in range(12):
            known = list(orders)
            a = known[-1] if chance.random() < 0.6 or place < len(first) else chance.choice(known)
            if append(chance.choice(family), a, chance.choice(known)):
                break
    program.results = list(unread)
    return program


def letter_replaced(text, letter, value):
    return re.sub(rf"\b{letter}\b", value, text)


def is_modest(value):
    return value.dim() <= 4 and value.numel() <= 2_000 and bool((value.abs() < 100).all())
