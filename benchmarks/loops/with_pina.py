"""PINA on Lightning: tensors with labels, and a logged `.item()` for each condition."""

import logging

import lightning
import pina
from pina.model import FeedForward
from pina.problem.zoo import BurgersProblem
from pina.solver import PhysicsInformedSingleModelSolver


def burgers():
    """An iteration is an epoch of one batch."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.seed_everything(0, verbose=False)
    problem = BurgersProblem(nu=0.01)
    for count, domains in ((2000, ["D"]), (100, ["t0", "boundary"])):
        problem.discretise_domain(count, "random", domains=domains)
    network = FeedForward(2, 1, layers=[32] * 3)
    quiet = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    solver = PhysicsInformedSingleModelSolver(problem, network)
    trainer = pina.Trainer(solver, max_epochs=0, accelerator="cpu", **dict.fromkeys(quiet, False))

    def train(n):
        trainer.fit_loop.max_epochs += n
        trainer.train()

    return train, [*network.parameters()]
