"""Opens the block of `run` or `check` once torch is imported, and closes it as the process ends.

This runs before the script, outside the package. Until torch is imported, it imports next to
nothing, so that a tool which never uses torch is neither slowed nor changed.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_PACKAGES = ("torch", "gradgrad")


class _ImportWatcher:
    """A finder that calls `then` when torch has been imported.

    If it was gradgrad that imported torch, the call waits until gradgrad is whole too.
    """

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._loading = then, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _PACKAGES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader: Any) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            self._loading += 1
            try:
                loader.exec_module(module)
            finally:
                self._loading -= 1
            if not self._loading and self in sys.meta_path:
                # Another thread may be going through the list, so it is not changed in place.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._then()

        loader.exec_module = exec_module


class _Process:
    """The block of this process's main thread."""

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._block: Any = None
        self._pid = os.getpid()  # Of the process that is to close the block. A fork inherits it.

    def setting(self, name: str) -> Any:
        import json

        return json.loads(self._settings)[name]

    def on_import(self) -> None:
        import threading
        from multiprocessing.util import register_after_fork

        _import_gradgrad()
        register_after_fork(self, _Process._after_fork)
        if threading.current_thread() is threading.main_thread():
            self._open()
            return
        import ctypes

        # A block belongs to one thread. This asks the main one to open it as soon as it runs.
        self._pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._open)
        ctypes.pythonapi.Py_AddPendingCall(self._pending, None)

    def _open(self, _: object = None) -> int:
        self._block = _import_gradgrad().compiling(**self.setting("options")).__enter__()
        if self._pid != os.getpid():
            from multiprocessing.util import Finalize

            # A forked worker ends without `atexit`.
            self._pid = os.getpid()
            Finalize(None, self.close, exitpriority=0)
        return 0

    def _after_fork(self) -> None:
        """A worker gets a block of its own inside the inherited one, to count its own steps."""
        if self._pid != os.getpid():
            self._open()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        is_first = self.setting("pid") == os.getpid()
        if (block := self._block) is None:
            if is_first:
                _say("gradgrad had nothing to do, since this process did not import torch")
            return
        failure, uncaught = None, getattr(sys, "last_value", None)
        raised = (type(uncaught), uncaught, sys.last_traceback) if uncaught else (None,) * 3
        try:
            block.__exit__(*raised)
        except Exception as error:
            import traceback

            failure = error
            _say("".join(traceback.format_exception(error, chain=False)).rstrip())
        # A child that made no step, such as a loader of data, has nothing to tell.
        unused = _import_gradgrad().compiling(**self.setting("options"))
        if is_first or block.explain() != unused.explain():
            rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK"))
            who = f"[rank {rank}] " if rank else "" if is_first else f"[process {os.getpid()}] "
            _say(who + (block.explain() if self.setting("explains") else block._summary()))
        if failure is not None and uncaught is None:
            os._exit(1)  # Eager mode would have raised this in the script.


class _CheckedProcess(_Process):
    """`check` examines one process, and leaves its children alone."""

    def _open(self, _: object = None) -> int:
        if self._pid == os.getpid():
            from importlib import import_module

            examination = import_module("gradgrad._diagnose.script").ScriptExamination
            self._block = examination(self.setting("steps")).__enter__()
        return 0

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        uncaught = getattr(sys, "last_value", None)
        if self._block is None:
            _say("gg.check: the script did not import torch, so nothing was examined")
            os._exit(1 if uncaught else 2)
        try:
            self._block.__exit__(type(uncaught), uncaught, None)
            _say(end="")
            # The script may have closed or replaced its streams.
            with open(1, "w", closefd=False, errors="replace") as output:
                status = self._block.conclude(output)
        except Exception:
            import traceback

            # Python would show this error, and then exit as if all were well.
            _say(traceback.format_exc().rstrip())
            status = 1
        if status:
            os._exit(status)


def _import_gradgrad() -> Any:
    """`python -m` may have found the package in the current folder, where a script cannot."""
    from importlib import import_module
    from pathlib import Path

    path, sys.path = sys.path, [*sys.path, str(Path(__file__).parents[3])]
    try:
        return import_module("gradgrad")
    finally:
        sys.path = path


def _say(text: str = "", end: str = "\n") -> None:
    """The script may have closed or replaced its streams."""
    from contextlib import suppress

    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    with suppress(OSError):
        os.write(2, f"{text}{end}".encode(errors="replace"))


def install() -> None:
    is_check = os.environ["GRADGRAD_RUN_VERB"] == "check"
    if is_check:
        del os.environ["GRADGRAD_RUN_PYTHON"]  # Without it, a child installs no hook.
    process = (_CheckedProcess if is_check else _Process)(os.environ["GRADGRAD_RUN"])
    sys.meta_path.insert(0, _ImportWatcher(process.on_import))
    # Handlers run in reverse order, so the script's own still run inside the block.
    atexit.register(process.close)
