"""Who runs each workload, and in which forms. A contender's time is that of its fastest form."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.losses.rewritten import REWRITTEN


class Contender(NamedTuple):
    title: str
    builder: str  # "module:function", from `(name, workload, form, cache)` to a `Step`.
    forms: Callable[[str], list[str]]
    package: str  # Its version dates what is remembered about the contender.
    compiles: bool = True

    @property
    def is_peer(self):
        return self.package != "gradgrad"


# Under `torch.compile`, the forms that nest forward mode raise an error about zero tensors.
FUNCTIONAL_FORMS = {
    "burgers": ["reverse"],
    "navier_stokes": ["reverse"],
    "kuramoto": ["reverse"],
    "poisson": ["Hessian trace in reverse"],
    "r1_conv": ["convolutions"],
}

JAX_FORMS = {
    "burgers": ["reverse", "forward", "jet", "Taylor by hand"],
    "navier_stokes": ["reverse", "forward", "Taylor by hand"],
    "kuramoto": ["reverse", "forward", "jet", "Taylor by hand"],
    "poisson": ["Hessian trace", "folx", "Laplacian by hand"],
    "gru_penalty": ["scan", "scan, unrolled by 4"],
    "lstm_penalty": ["scan", "scan, unrolled by 4"],
    "adversarial_text": ["scan", "scan, unrolled by 4"],
    "r1_conv": ["convolutions", "patches"],
}


def one_form(name):
    return [""]


def operator_forms(name):
    return [""] * (name in REWRITTEN) + ["value_and_grad under no_grad"] * (name == "lyapunov")


CONTENDERS = {
    "eager": Contender("eager", "benchmarks.losses.steps:eager", one_form, "torch", compiles=False),
    "make_fx": Contender(
        "make_fx + Inductor", "benchmarks.losses.peers.with_inductor:traced", one_form, "torch"
    ),
    "func": Contender(
        "torch.compile + func",
        "benchmarks.losses.peers.with_inductor:functional",
        lambda name: FUNCTIONAL_FORMS.get(name, [""]),
        "torch",
    ),
    "jax": Contender(
        "JAX",
        "benchmarks.losses.peers.with_jax:step",
        lambda name: JAX_FORMS.get(name, [""]),
        "jax",
    ),
    "unchanged": Contender(
        "gradgrad, unchanged", "benchmarks.losses.steps:unchanged", one_form, "gradgrad"
    ),
    "operators": Contender(
        "gradgrad, operators", "benchmarks.losses.steps:operators", operator_forms, "gradgrad"
    ),
}
