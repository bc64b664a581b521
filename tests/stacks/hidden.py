"""gradgrad on a PyTorch without a private name: `python -m tests.stacks.hidden EVERY [NAME ...]`.

A name is hidden from gradgrad alone, since a release without it would not use it either. Prints,
as JSON, what became of each name; with none given, of one in EVERY that gradgrad asks for.
"""

import json
import multiprocessing
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

PACKAGE = str(Path(find_spec("gradgrad").origin).parent)
# PyTorch's C code looks these up, while a frame of gradgrad is the innermost.
ASKED_BY_TORCH = (
    "linear",
    "find_torch_dispatch_rule",
    "_SingleLevelFunction",
    "_bind_default_args",
)
hidden, asked = set(), set()


class Guarded:
    def __getattribute__(self, name):
        if sys._getframe(1).f_code.co_filename.startswith(PACKAGE) and not name.startswith("__"):
            path = f"{super().__getattribute__('__name__')}.{name}"
            if path in hidden:
                raise AttributeError(f"{path} is hidden")
            found = super().__getattribute__(name)
            if "._" in path and not isinstance(found, ModuleType) and name not in ASKED_BY_TORCH:
                asked.add(path)
            return found
        return super().__getattribute__(name)


def guard(module):
    if type(module) is ModuleType:
        module.__class__ = type("module", (Guarded, ModuleType), {})


def error_of_gradients():
    """Against finite differences, for a Laplacian through a layer norm: eager, then compiled."""
    import gradgrad as gg

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 1)).double()
    x, weight = torch.randn(6, 1, dtype=torch.float64), model[0].weight

    def nested(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x, create_graph=True)[0].square().mean()

    def looped(x):
        return gg.scan(
            lambda total, _: (total + nested(x) / 2, None),
            x.new_zeros(()),
            length=2,
            recompute=True,
        )[0]

    def by_operator(x):
        return gg.laplacian(model)(x).square().mean()

    def shifted(step):
        weight.data += step
        value = nested(x).item()
        weight.data -= step
        return value

    direction = torch.randn_like(weight)
    right = (shifted(1e-6 * direction) - shifted(-1e-6 * direction)) / 2e-6
    losses = gg.higher_order()(nested), by_operator, looped, *map(gg.compile, (nested, by_operator))
    slopes = [(torch.autograd.grad(loss(x), weight)[0] * direction).sum() for loss in losses]
    return (torch.stack(slopes) / right - 1).abs().max().item()


def outcome(name):
    hidden.add(name)
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == "torch" and (not name or name.rpartition(".")[0] == path):
            guard(module)
    try:
        with warnings.catch_warnings(action="ignore"):
            verdict = "right" if error_of_gradients() < 1e-6 else "wrong"
    except Exception as error:
        verdict = f"{type(error).__name__}: {error}"
    return verdict, sorted(asked)


def main(every, names):
    for slow in ("torch._dynamo", "torch.fx.experimental.symbolic_shapes", "llvmlite.binding"):
        import_module(slow)
    torch.set_num_threads(1)
    # gradgrad reads names as it is imported, so each name gets a process that has not done so.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        verdicts = {}
        for name in names or processes.apply(outcome, ("",))[1][::every]:
            verdict, _ = processes.apply(outcome, (name,))
            verdicts[name] = verdict
    print(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
