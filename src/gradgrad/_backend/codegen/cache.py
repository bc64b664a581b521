"""Kernels and listings on disk, a file for each. Any failure here costs a recompile and no more."""

import hashlib
import itertools
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import sympy
import torch

LIMIT = 128 << 20
_writes, _WRITES_FOR_A_TRIM = itertools.count(), 512
_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("GRADGRAD_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "gradgrad"


@cache
def versions() -> str:
    """The libraries and the source that decide what an entry holds. Every key includes this."""
    package = Path(__file__).parents[2]
    paths = (p for part in ("_backend", "_ir", "_torch") for p in (package / part).rglob("*.py*"))
    sources = b"".join(p.read_bytes() for p in sorted(paths) if p.parent.name != "__pycache__")
    libraries = torch.__version__, sympy.__version__, llvmlite.__version__, llvm.llvm_version_info
    return f"{libraries} {hashlib.sha256(sources).hexdigest()}"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    with suppress(OSError, RuntimeError):
        path = folder() / f"{key}.kernel"
        content = path.read_bytes()
        if content[:_DIGEST] == _seal(key, content[_DIGEST:]):
            with suppress(OSError):
                path.touch()  # the least recently used go first
            return content[_DIGEST:]
    return None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(suffix=".kernel", prefix="partial-", dir=folder())
        try:
            with open(handle, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(partial, folder() / f"{key}.kernel")
        finally:
            Path(partial).unlink(missing_ok=True)
    # Listing a full cache takes longer than most compiles, so a process does that rarely.
    if next(_writes) % _WRITES_FOR_A_TRIM == 0:
        trim()


def trim() -> None:
    """Remove the least recently used entries beyond `LIMIT` bytes."""
    entries = []
    with suppress(OSError, RuntimeError):
        for path in folder().glob("*.kernel"):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, 4096), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > LIMIT:
            with suppress(OSError):
                path.unlink()
