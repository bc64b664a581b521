"""`python -m gradgrad run`, against plain Python and against finite differences."""

import os
import re
import subprocess
import sys
import textwrap
import venv

import pytest

RUN = ("-m", "gradgrad", "run")
# PyTorch alone has the gradient of this loss wrong.
WORK = """
def work(*_):
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 1)).double()
    x, w = torch.linspace(0, 1, 8).double()[:, None].requires_grad_(), net[0].weight
    d = lambda y: torch.autograd.grad(y.sum(), x, create_graph=True)[0]
    loss = lambda: d(d(net(x))).square().mean()
    loss().backward()
    w.data[0] += 1e-6
    above = loss().item()
    w.data[0] -= 2e-6
    slope = (above - loss().item()) / 2e-6
    print("right" if abs(w.grad[0].item() / slope - 1) < 1e-5 else "wrong", flush=True)
"""


@pytest.fixture
def python(tmp_path):
    def run(source, *words, **variables):
        (tmp_path / "train.py").write_text(WORK + textwrap.dedent(source))
        options = {"cwd": tmp_path, "env": os.environ | variables, "timeout": 600}
        return subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)

    return run


LOOKS_AROUND = """
    import atexit, os, pickle, sys, threading

    class Net: pass

    def late():
        threading.main_thread().join()
        print(Net.__name__)

    atexit.register(lambda: print(len(pickle.dumps(Net()))))
    threading.Thread(target=late).start()
    print(__file__, __name__, __spec__ and __spec__.name, sys.argv, sys.orig_argv[1:], sys.path)
    print(sys.flags, sys.warnoptions, "torch" in sys.modules, "gradgrad" in sys.modules)
    print(getattr(sys, "customised", None), flush=True)
    with open("log", "w") as sys.stderr:
        sys.exit(3)
"""


@pytest.mark.parametrize(
    ("options", "target"), [([], ["train.py"]), (["-u", "-O", "-Wd"], ["-m", "train"])]
)
def test_the_script_sees_what_it_would_under_python(python, tmp_path, options, target):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys\nsys.customised = __name__")
    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    words = *target, "--", "-5", "-m", "--explain", "--c", "--"
    plain, ours = (
        python(LOOKS_AROUND, *options, *runner, *words, PYTHONPATH=path) for runner in ((), RUN)
    )
    assert (ours.returncode, ours.stdout) == (3, plain.stdout)
    assert "sitecustomize" in plain.stdout and "did not import torch" in ours.stderr


def test_the_launcher_does_not_import_torch(python):
    imported = re.findall(r"\| +(\S+)$", python("", "-Ximporttime", *RUN, "train.py").stderr, re.M)
    assert "gradgrad._run.launch" in imported and "torch" not in imported


def test_an_interpreter_that_would_skip_the_hook_is_refused(python):
    done = python("print('ran')", "-Sm", *RUN[1:], "train.py", PYTHONPATH=os.pathsep.join(sys.path))
    assert (done.returncode, done.stdout) == (1, "") and "-E, -I and -S" in done.stderr


def test_the_block_opens_with_torch_and_reaches_a_forked_worker(python):
    source = """
        import multiprocessing, os
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        import torch
        print(torch.get_num_threads() == min(2, os.cpu_count()))
        torch.set_num_threads(1)
        work()
        list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        1 / 0
    """
    done = python(source, *RUN, "train.py", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    assert (done.returncode, done.stdout.split()) == (1, ["True", "right", "right"])
    assert "ZeroDivisionError" in done.stderr and "runpy" not in done.stderr
    assert len(re.findall(r"^\[process \d+\] gradgrad", done.stderr, re.MULTILINE)) == 1
    assert done.stderr.splitlines()[-1].startswith("gradgrad ")


def test_a_spawned_worker_is_mended(python):
    source = """
        if __name__ == "__main__":
            import multiprocessing
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    assert python(source, *RUN, "train.py").stdout.split() == ["right"]


def test_another_environment_is_left_alone(python, tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "torch.py").touch()
    source = f"""
        import subprocess
        asked = "import sys, torch; print(sorted(m for m in sys.modules if 'gradgrad' in m))"
        subprocess.run([{str(tmp_path / "other/bin/python")!r}, "-c", asked], check=True)
    """
    done = python(source, *RUN, "train.py")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "[]\n", 1)


WAYS = {
    "gradgrad first": "import gradgrad; work()",
    "a search first": "import importlib.util as u; u.find_spec('torch'); import torch.nn; work()",
    "a thread first": """
        import threading
        thread = threading.Thread(target=__import__, args=["torch"])
        thread.start()
        thread.join()
        work()
    """,
    "at exit": "import atexit, torch; atexit.register(work)",
    "a task": """
        import asyncio
        async def start():
            import torch
        asyncio.run(start())
        work()
    """,
    "a fork before the import": """
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=work).start()
    """,
    "a fork server": """
        import torch
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, start_method="forkserver")
    """,
    "a new interpreter, as Lightning starts": """
        import subprocess, sys
        work() if sys.argv[1:] else subprocess.run([sys.executable, __file__, "child"])
    """,
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_reach_torch(python, way):
    done = python(WAYS[way], *RUN, "train.py")
    assert (done.returncode, done.stdout.split()) == (0, ["right"]), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.sweep
def test_the_work_is_wrong_without_gradgrad(python):
    assert python("work()", "train.py").stdout.split() == ["wrong"]


def test_the_back_end_can_be_chosen(python):
    ran = python("work()", *RUN, "--backend", "eager", "train.py")
    assert (ran.returncode, ran.stdout) == (0, "right\n")
    assert 'compiled nothing, as backend="eager" asks' in ran.stderr
