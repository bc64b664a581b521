"""Puts back whatever an evaluation changed: tensors, modules and random generators."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from gradgrad._torch.dispatch import has_memory, set_version
from gradgrad._torch.tracing import version


class Undo:
    """Each method saves the state of an object that it has not met before.

    `run`, or the end of a `with` block, puts it all back, the last first.
    """

    def __init__(self, generators: Iterable[Any] = ()) -> None:
        self._met: dict[tuple[int, str], Any] = {}
        self._actions: list[Callable[[], Any]] = []
        for generator in generators:
            self.generator(generator)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.run()

    def run(self) -> None:
        while self._actions:
            self._actions.pop()()
        self._met.clear()

    def generator(self, generator: Any) -> None:
        """One of PyTorch's, Python's or NumPy's."""
        if self._is_new(generator):
            self._actions.append(saved(generator))

    def memory(self, storage: torch.UntypedStorage) -> None:
        if self._is_new(storage):
            self._actions.append(partial(_refill, storage, storage.clone()))

    def values(self, tensor: Tensor, read: Callable[[Tensor], Tensor] = Tensor.detach) -> None:
        """Unlike `memory`, only the entries of `tensor`, which `read` gives."""
        if self._is_new(tensor, "values"):
            before = read(tensor).clone()
            self._actions.append(lambda: tensor.data.copy_(before))

    def tensor(self, tensor: Tensor) -> None:
        """All but its values, which need saving only if they are written."""
        if not self._is_new(tensor) or tensor.is_inference():
            return
        number = version(tensor)
        self._actions.append(
            lambda: None if version(tensor) == number else set_version(tensor, number)
        )
        if tensor.is_leaf or tensor.retains_grad:
            self._actions.append(partial(_reattach, tensor, tensor.requires_grad, tensor.grad))
            if tensor.grad is not None:
                self.tensor(tensor.grad)
        if tensor.is_leaf and has_memory(tensor):
            self._actions.append(partial(_rebind, tensor, tensor.data))

    def module(self, root: nn.Module) -> None:
        """Its attributes, and the tables and lists among them, such as that of its buffers.

        This has to precede the loss, which may call a module with other weights swapped in.
        """
        for module in filter(self._is_new, root.modules()):
            for held in (vars(module), *vars(module).values()):
                if isinstance(held, dict):
                    self._actions.append(partial(_restore_table, held, dict(held)))
                elif isinstance(held, list):
                    self._actions.append(partial(held.__setitem__, slice(None), list(held)))

    def optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Its tables. The tensors in them are saved as they are written."""
        if self._is_new(optimizer):
            for table in (optimizer.state, *optimizer.state.values(), *optimizer.param_groups):
                self._actions.append(partial(_restore_table, table, dict(table)))

    def _is_new(self, thing: Any, part: str = "") -> bool:
        new = (id(thing), part) not in self._met
        self._met[id(thing), part] = thing
        return new


def saved(generator: Any) -> Callable[[], Any]:
    """A function that puts `generator` back as it is now, as often as it is called."""
    bits: Any = getattr(generator, "bit_generator", None)
    if hasattr(bits, "state"):
        return partial(setattr, bits, "state", bits.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _refill(storage: torch.UntypedStorage, before: torch.UntypedStorage) -> None:
    if storage.nbytes() != before.nbytes():
        storage.resize_(before.nbytes())
    storage.copy_(before)


def _reattach(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if tensor.requires_grad != requires_grad:
        # A buffer that took in a tensor with a graph is no longer a leaf.
        (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(requires_grad)
    if tensor.grad is not grad:
        tensor.grad = grad


def _rebind(tensor: Tensor, data: Tensor) -> None:
    if tensor.dtype != data.dtype or not tensor.is_set_to(data):
        tensor.data = data


def _restore_table(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    if table.keys() != before.keys() or any(table[key] is not before[key] for key in before):
        table.clear()
        for key, value in before.items():
            table[key] = value
