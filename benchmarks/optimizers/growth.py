"""How an iteration of GaussNewton grows with the weights: `python -m benchmarks.optimizers.growth`.

Each network is trained on `helmholtz` in a process of its own. The first step compiles, and the
second is timed. This early, the sketch has its least height at every width.
"""

import resource
import sys
import time

import torch

import gradgrad as gg
from benchmarks.optimizers.problems import helmholtz
from benchmarks.optimizers.race import alone

WIDTHS = 32, 64, 128, 222
ITERATIONS = 2


def measure(width):
    """The number of weights, CPU seconds for an iteration, and the process's peak memory in GB."""
    torch.manual_seed(0)
    problem = helmholtz(width)
    optimizer = gg.optim.GaussNewton(problem.model.parameters(), max_iter=1)
    optimizer.step(problem.residuals)
    optimizer.param_groups[0]["max_iter"] = ITERATIONS
    start = time.process_time()
    optimizer.step(problem.residuals)
    seconds = (time.process_time() - start) / ITERATIONS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    return sum(p.numel() for p in problem.model.parameters()), seconds, gigabytes


def main():
    print("| weights | seconds for an iteration | peak GB |\n| ---: | ---: | ---: |")
    for width in WIDTHS:
        print("| {:,} | {:.1f} | {:.1f} |".format(*alone(measure, width)), flush=True)


if __name__ == "__main__":
    main()
