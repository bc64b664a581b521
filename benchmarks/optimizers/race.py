"""How soon each optimizer solves five equations. Run `python -m benchmarks.optimizers`.

Time is this process's CPU time on one thread, compiling from an empty cache included, and the
measuring of errors left out. Its unit is one eager evaluation of the loss and its gradient.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from scipy.optimize import minimize
from torch.nn.utils import parameters_to_vector
from tqdm import tqdm

import gradgrad as gg
from benchmarks.optimizers.problems import PROBLEMS


class Target(NamedTuple):
    problem: str
    method: str
    error: float
    units: int


TARGETS = [
    Target("poisson2", "GaussNewton", 1e-7, 2_500),
    Target("poisson2", "Broyden", 1e-7, 3_000),
    Target("poisson5", "GaussNewton", 1e-6, 300),
    Target("burgers", "GaussNewton", 3e-6, 1_000),
    Target("burgers", "Broyden", 1e-4, 4_000),
    Target("kovasznay", "GaussNewton", 1e-6, 1_000),
    Target("helmholtz", "GaussNewton", 1e-5, 1_500),
]
OURS = "GaussNewton", "Broyden", "LBFGS"
METHODS = *OURS, "Adam", "PyTorch's L-BFGS", "SciPy's BFGS"
# Every method runs on these. On the larger networks, one iteration of SciPy's takes up to a minute.
COMPARED = "poisson2", "poisson5", "burgers"


class Finished(Exception):
    pass


def closure_for(problem):
    """Every method that takes a closure gets the same compiled loss."""
    loss = gg.compile(problem.loss)

    def closure():
        problem.model.zero_grad()
        value = loss()
        value.backward()
        return value

    return closure


def train_with_scipy(problem, report):
    parameters, closure = list(problem.model.parameters()), closure_for(problem)

    def write(vector):
        with torch.no_grad():
            for p, part in zip(
                parameters, vector.split([p.numel() for p in parameters]), strict=True
            ):
                p.copy_(part.view_as(p))

    def objective(array):
        write(torch.from_numpy(array))
        return closure().item(), parameters_to_vector(p.grad for p in parameters).numpy()

    start = parameters_to_vector(parameters).detach().numpy()
    options = {"gtol": 0, "maxiter": 10**9}
    minimize(
        objective, start, jac=True, method="BFGS", callback=lambda _: report(), options=options
    )


def train(problem, method, report):
    """Calls `report` after each step, until that raises or the method stops."""
    if method == "SciPy's BFGS":
        return train_with_scipy(problem, report)
    parameters = problem.model.parameters()
    if method == "Adam":
        optimizer = torch.optim.Adam(parameters, 3e-3)
    elif method == "PyTorch's L-BFGS":
        # With its default tolerances it would stop far sooner.
        optimizer = torch.optim.LBFGS(
            parameters, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
    else:
        optimizer = getattr(gg.optim, method)(parameters)
    function = problem.residuals if method == "GaussNewton" else closure_for(problem)
    while not getattr(optimizer, "stall", None):
        optimizer.step(function)
        report()
    return None


def curve(name, method, seed, goal, seconds):
    """(seconds, error) pairs, up to the first error under `goal` or the first past `seconds`."""
    torch.manual_seed(seed)
    problem = PROBLEMS[name]()
    points, start = [(0.0, problem.error())], time.process_time()

    def report():
        nonlocal start
        now = time.process_time() - start
        if now > 1.03 * points[-1][0] + 0.05:
            points.append((now, problem.error()))
            start = time.process_time() - now
            if points[-1][1] <= goal or now > seconds:
                raise Finished

    with suppress(Finished):
        train(problem, method, report)
    return points


def unit(name):
    problem, times = PROBLEMS[name](), []
    while len(times) < 60 and sum(times) < 4:
        start = time.process_time()
        problem.loss().backward()
        times.append(time.process_time() - start)
    return statistics.median(times)


def own_share(steps=40):
    """The fraction of a compiled `burgers` iteration that LBFGS spends outside the closure."""
    torch.manual_seed(0)
    problem, inside = PROBLEMS["burgers"](), []
    optimizer, closure = gg.optim.LBFGS(problem.model.parameters()), closure_for(problem)

    def timed():
        start = time.process_time()
        loss = closure()
        inside.append(time.process_time() - start)
        return loss

    shares = []
    for _ in range(steps):
        inside.clear()
        start = time.process_time()
        optimizer.step(timed)
        shares.append(1 - sum(inside) / (time.process_time() - start))
    return statistics.median(shares)


def with_empty_cache(function, *args):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADGRAD_CACHE_DIR"] = folder
        return function(*args)


def alone(function, *args):
    """`function(*args)`, in a process that has imported PyTorch and compiled nothing."""
    context = multiprocessing.get_context("forkserver")
    # Any optimizer of PyTorch's imports Dynamo.
    context.set_forkserver_preload(
        ["benchmarks.optimizers.problems", "scipy.optimize", "torch._dynamo"]
    )
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(with_empty_cache, function, *args).result()


def plot(curves, path):
    figure = Figure(figsize=(3.2 * len(curves), 3.6), layout="constrained")
    panels = figure.subplots(1, len(curves), squeeze=False)[0]
    for axes, (name, methods) in zip(panels, curves.items(), strict=True):
        for method, points in methods.items():
            seconds, errors = zip(*points[1:], strict=True)
            style = "-" if method in OURS else "--"
            axes.loglog(seconds, errors, style, color=f"C{METHODS.index(method)}", label=method)
        axes.set(title=name, xlabel="CPU seconds on one thread", xlim=(0.5, None))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("relative L2 error")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.optimizers", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=3, help="runs for each target")
    parser.add_argument("--seconds", type=float, default=5, help="for each method without a target")
    parser.add_argument("--jobs", type=int, default=min(2, os.cpu_count()), help="runs at once")
    parser.add_argument("--out", type=Path, default=Path("out/optimizers"))
    options = parser.parse_args(arguments)
    os.environ["OMP_NUM_THREADS"] = "1"  # SciPy's BLAS reads this as it loads.
    one = {name: alone(unit, name) for name in options.problems}
    share = alone(own_share)
    targets = [target for target in TARGETS if target.problem in one]
    compared = [name for name in one if name in COMPARED]
    # The longest runs start first.
    jobs = {
        (name, method, seed): (goal, allowed * one[name])
        for name, method, goal, allowed in reversed(targets)
        for seed in range(options.seeds)
    }
    for name, method in product(compared, METHODS):
        jobs.setdefault((name, method, 0), (0, options.seconds))
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = pool.map(lambda job: alone(curve, *job, *jobs[job]), jobs)
        runs = dict(zip(jobs, tqdm(runs, total=len(jobs)), strict=True))
    curves = {name: {m: runs[name, m, 0] for m in METHODS} for name in compared}
    rows = [
        "| problem | unit, ms | optimizer | error | allowed units | median | each seed |",
        "| --- | ---: | --- | ---: | ---: | ---: | --- |",
    ]
    for name, method, goal, allowed in targets:
        ends = [runs[name, method, seed] for seed in range(options.seeds)]
        units = [run[-1][0] / one[name] if run[-1][1] <= goal else math.inf for run in ends]
        ordered = sorted(range(options.seeds), key=units.__getitem__)
        curves.setdefault(name, {})[method] = ends[ordered[len(ordered) // 2]]
        each = "; ".join(
            f"{n:,.0f}" if n < math.inf else f"only {run[-1][1]:.0e}"
            for n, run in zip(units, ends, strict=True)
        )
        rows.append(
            f"| `{name}` | {1e3 * one[name]:.1f} | `{method}` | {goal:.0e} | {allowed:,} "
            f"| {statistics.median(units):,.0f} | {each} |"
        )
    print("\n".join(rows))
    print(f"\nLBFGS's own work is {share:.1%} of a compiled burgers iteration (allowed: 10%).")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {"table": rows, "own_share": share, "curves": curves}
    (options.out / "results.json").write_text(json.dumps(results), encoding="utf-8")
    plot(curves, options.out / "optimizers.png")
    print(f"See {options.out / 'optimizers.png'}")
