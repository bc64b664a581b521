"""Builds the mock's C++ files, once for each version of them."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

import torch


def built(name, *options):
    source = Path(__file__).with_name(name)
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()
    library = source.parent / "__pycache__" / f"{source.stem}-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-w", "-fPIC", "-shared", source, "-o", partial]
        subprocess.run([*command, *options], check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library))


@cache
def backend():
    home = Path(torch.__file__).parent
    return built(
        "backend.cpp", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"
    )
