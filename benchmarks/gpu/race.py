"""The race on a GPU. Contenders compile side by side, then take turns."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from threading import Lock

from benchmarks.gpu import steps as gpu_steps
from benchmarks.harness import worker
from benchmarks.harness.worker import Failure, Worker
from benchmarks.losses import reference
from benchmarks.losses.contenders import CONTENDERS
from benchmarks.losses.race import Race, installed
from benchmarks.losses.rewritten import REWRITTEN


def _jax_form(place):
    """The first form is the plainest, and the last is the one with most work by hand."""

    def form(name):
        forms = CONTENDERS["jax"].forms(name)
        return forms[place] if installed("jax") and (place == 0 or forms[1:]) else None

    return form


def _ours(builder, forms):
    """Native kernels pass convolutions on to Inductor."""
    return {
        f"{form} loop" if builder == "loop" else form: (
            builder,
            lambda name, form=form: None if "native" in form and name == "r1_conv" else form,
        )
        for form in forms
    }


NATIVE, INDUCTOR = ("native", "native, graphs"), ("Inductor", "Inductor, graphs")
# Title: the builder in `gpu_steps`, and its form for a workload, or None if it sits that one out.
STEPS = {
    "eager": ("eager", lambda name: ""),
    "eager in a CUDA graph": ("eager", lambda name: "graph"),
    "torch.compile + func": ("functional", lambda name: CONTENDERS["func"].forms(name)[0]),
    "JAX": ("with_jax", _jax_form(0)),
    "JAX, tuned": ("with_jax", _jax_form(-1)),
    **_ours("gradgrad", INDUCTOR + NATIVE),
    "Inductor, graphs, operators": (
        "gradgrad",
        lambda name: "Inductor, graphs, operators" if name in REWRITTEN else None,
    ),
}
LOOPS = {"eager loop": ("loop", lambda name: "eager"), **_ours("loop", INDUCTOR + NATIVE)}
COLUMNS = STEPS | LOOPS
# The slowest to compile start first. Last come those that find their kernels in a shared cache.
_ORDER = ("functional", "with_jax", "gradgrad", "loop", "eager")
_PROGRAM_LIMIT = 900  # CPU seconds
_WITHOUT_GRAPHS = (NATIVE[0], INDUCTOR[0])


def jobs(names, titles):
    """Workload, title, builder and form, in the order in which they start."""
    found = [
        (name, title, COLUMNS[title][0], form)
        for title in titles
        for name in names
        if (form := COLUMNS[title][1](name)) is not None
    ]
    return sorted(found, key=lambda job: (job[3] in _WITHOUT_GRAPHS, _ORDER.index(job[2])))


class GpuRace(Race):
    _starting = Lock()

    def worker(self):
        # Started together, workers would inherit each other's pipes.
        with self._starting:
            return Worker(os.cpu_count(), self.options.limit, stock_malloc=True)

    def __call__(self, names, titles, caches, wait_for_quiet):
        """Yields each workload with an entry for each contender. All stay in memory until timed."""
        results = {name: {} for name in names}
        with ExitStack() as stack, ThreadPoolExecutor(self.options.jobs) as pool:
            right = {name: pool.submit(self._reference, name) for name in names}
            pending = {name: [] for name in names}
            users = defaultdict(list)
            for name, title, builder, form in jobs(names, titles):
                entry = results[name][title] = {}
                cache = (
                    caches / name / (form.partition(",")[0] if form in NATIVE + INDUCTOR else title)
                )
                job = f"benchmarks.gpu.steps:{builder}", name, form, cache
                ready = pool.submit(self._ready, stack, job, entry, right[name], [*users[cache]])
                users[cache].append(ready)
                pending[name].append((entry, ready))
            running = [
                [(entry, ready.result()) for entry, ready in entries if ready.result()]
                for entries in pending.values()
            ]
            wait_for_quiet()
            for name, contenders in zip(names, running, strict=True):
                self.progress(f"{name}: timing")
                self.time(contenders)
                yield name, results[name]

    def program(self, name, form, cache):
        with Worker(os.cpu_count(), _PROGRAM_LIMIT, stock_malloc=True) as process:
            try:
                job = name, form, cache, self.options.program_seconds
                return process.call(gpu_steps.program, *job)
            except Failure as failure:
                return {"failure": str(failure)}

    def _reference(self, name):
        with self.worker() as process:
            return process.call(gpu_steps.float64_gradients, name)

    def _ready(self, stack, job, entry, right, earlier):
        wait(earlier)
        process = stack.enter_context(self.worker())
        try:
            gradients, entry["first"] = process.call(worker.prepare, *job)
            entry["error"] = reference.error(gradients, right.result())
            if not entry["error"] <= reference.TOLERANCE:
                raise Failure(f"wrong gradients, off by {entry['error']:.2g}")
        except Failure as failure:
            entry["failure"] = str(failure)
            process.__exit__()
        self.progress(f"{job[1]}: {job[0].partition(':')[2]} {job[2]}: {entry}")
        return None if "failure" in entry else process
