"""All contenders on one workload: compile, check, then time in turns."""

import json
import statistics
import tempfile
from contextlib import ExitStack
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.harness import worker
from benchmarks.harness.worker import Failure, Worker
from benchmarks.losses import reference
from benchmarks.losses.contenders import CONTENDERS


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


class Race:
    """`options` are those of the command line. `progress` is told what is about to happen."""

    def __init__(self, options, progress):
        self.options, self.progress = options, progress

    def worker(self):
        return Worker(self.options.threads, self.options.limit, self.options.stock_malloc)

    def __call__(self, name):
        self.progress(f"{name}: reference")
        with self.worker() as process:
            right, flops = process.call(reference.gradients_and_flops, name)
        entries, running = [], []
        with ExitStack() as stack:
            for key in self.options.contenders:
                for form in CONTENDERS[key].forms(name):
                    self.progress(f"{name}: {CONTENDERS[key].title} {form}")
                    entries.append(entry := {"contender": key, "form": form})
                    try:
                        running.append((entry, self.enter(stack, name, entry, right)))
                    except Failure as failure:
                        entry["failure"] = str(failure)
            self.progress(f"{name}: timing")
            self.time(running)
        return {"flops": flops, "entries": entries}

    def enter(self, stack, name, entry, right):
        """A worker that is ready to be timed."""
        contender = CONTENDERS[entry["contender"]]
        if not contender.is_peer:
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        elif release := installed(contender.package):
            folder = f"{contender.package}-{release}-{self.options.threads}-threads"
            cache = self.options.caches.resolve() / folder
        else:
            raise Failure("not installed")
        job = contender.builder, name, entry["form"], cache
        if contender.compiles:
            entry["first"] = self.first_compile(job, cache / f"{name}-{entry['contender']}.json")
        process = stack.enter_context(self.worker())
        gradients, seconds = process.call(worker.prepare, *job)
        if contender.compiles:
            entry["cached"] = seconds
        entry["error"] = reference.error(gradients, right)
        if not entry["error"] <= reference.TOLERANCE:
            raise Failure(f"wrong gradients, off by {entry['error']:.2g}")
        return process

    def first_compile(self, job, record):
        """What compiling into an empty cache cost, now or when the cache was filled."""
        known, form = json.loads(record.read_text()) if record.exists() else {}, job[2]
        if form not in known or known[form].get("limit", self.options.limit) < self.options.limit:
            with self.worker() as process:
                try:
                    known[form] = process.call(worker.prepare, *job)[1]
                except Failure as failure:
                    if not str(failure).startswith("over "):
                        raise
                    known[form] = {"failure": str(failure), "limit": self.options.limit}
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(known))
        if "failure" in known[form]:
            raise Failure(known[form]["failure"])
        return known[form]

    def time(self, running):
        for _ in range(self.options.rounds):
            for entry, process in running:
                times = process.call(worker.step_times, self.options.seconds)
                entry.setdefault("rounds", []).append(1e3 * statistics.median(times))
        for entry, process in running:
            entry["ms"] = statistics.median(entry["rounds"])
            entry["megabytes"] = process.call(worker.megabytes)
