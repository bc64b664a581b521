"""Products with a constant sparse matrix, which `torch.func` cannot wrap."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._autodiff.rules import through_plain_autograd
from gradgrad._torch.functorch import transforms_active

_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _product(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not transforms_active():
        return NotImplemented
    fixed = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.layout in _COMPRESSED}
    if not fixed or any(x.requires_grad for x in fixed.values()):
        return NotImplemented

    def of_dense(*dense: Any, **options: Any) -> Any:
        return op(*(fixed.get(i, x) for i, x in enumerate(dense)), **options)

    dense = [None if i in fixed else x for i, x in enumerate(args)]
    return through_plain_autograd(of_dense, *dense, **kwargs)


_METHODS = [getattr(home, name) for home in (torch, Tensor) for name in ("matmul", "mm", "mv")]
for _op in (*_METHODS, Tensor.__matmul__, torch.spmm, torch.sparse.mm):
    twin_of(_op, adapts=True)(partial(_product, _op))
