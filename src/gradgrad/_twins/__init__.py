"""A twin for each operator that PyTorch cannot differentiate again, a file for each family.

A twin runs with the mode on, so it may call other operators that have twins. It returns
`NotImplemented` where PyTorch is right, and for bad arguments, so that PyTorch's kernel reports
them. It must run on fake tensors and under `vmap`: it never branches on data.
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
