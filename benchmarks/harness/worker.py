"""A process for one contender, stopped between its turns so that its idle threads slow nobody."""

import multiprocessing
import os
import pkgutil
import signal
import threading
import time
from contextlib import suppress

import torch
from tqdm import tqdm

from benchmarks.harness import memory
from benchmarks.harness.timing import turns
from benchmarks.losses.reference import make

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["benchmarks.harness.worker"])


class Failure(Exception):
    """Why a contender has no time."""


class Worker:
    """Calls functions of this module, or any other, in a process of its own."""

    def __init__(self, threads, limit, stock_malloc):
        self._pipe, theirs = _processes.Pipe()
        self._process = _processes.Process(
            target=_serve, args=(theirs, threads, limit, stock_malloc)
        )
        self._process.start()
        theirs.close()

    def call(self, function, *args):
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send((function, args))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            answer = Failure(f"crashed with exit code {self._process.exitcode}")
        self._signal(signal.SIGSTOP)
        if isinstance(answer, Failure):
            raise answer
        return answer

    def _signal(self, number):
        if self._process.is_alive():
            os.kill(self._process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._signal(signal.SIGKILL)
        self._process.join()


def _cpu_seconds():
    """Of this process and the compilers that it has run."""
    return sum(os.times()[:4])


def _serve(pipe, threads, limit, stock_malloc):
    if not stock_malloc:
        memory.keep_freed_memory()
    # XLA has no setting for its thread count: it takes one for each core that it may use.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # Inductor's bars would leak a semaphore when it is killed.

    def watch(done, end):
        while not done.wait(1):
            if _cpu_seconds() > end:
                pipe.send(Failure(f"over {limit:g} s"))
                return

    while True:
        function, args = pipe.recv()
        done = threading.Event()
        threading.Thread(target=watch, args=(done, _cpu_seconds() + limit), daemon=True).start()
        try:
            answer = function(*args)
        except Exception as error:
            answer = Failure(f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0])
        done.set()
        pipe.send(answer)


_step = None


def prepare(builder, name, form, cache):
    """Build the step and take it once. Gives its gradients, and CPU and wall-clock seconds."""
    global _step
    workload = make(name)
    cpu, wall = _cpu_seconds(), time.perf_counter()
    _step = pkgutil.resolve_name(builder)(name, workload, form, cache)
    _step.run()
    seconds = {"cpu": _cpu_seconds() - cpu, "wall": time.perf_counter() - wall}
    # The step that is checked is one like those that are timed, not the first.
    _step.reset()
    return _step.gradients(_step.run()), seconds


def step_times(seconds):
    """The first steps of a turn wake the threads and fill the caches, and are left out."""
    turns([_step.run], seconds=seconds / 4, reset=_step.reset)
    return turns([_step.run], seconds=seconds, reset=_step.reset)[0]


def megabytes():
    with suppress(OSError, AttributeError):
        _step.reset()
        return memory.peak(_step.run)
    return None
