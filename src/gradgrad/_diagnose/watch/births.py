"""Where each `nn.Parameter` is made, and which ones are loaded. PyTorch has no hook for either."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._autodiff.patches import Patches
from gradgrad._diagnose.watch.places import user_stack
from gradgrad._diagnose.watch.record import Stack, UserCall, parted
from gradgrad._ir.location import running_frames

# These make parameters with their values, and need not call `load_state_dict`.
_LOADERS = ("from_pretrained", "_rebuild_parameter", "_rebuild_parameter_with_state")


class Birth(NamedTuple):
    stack: Stack
    # How many backward passes had been made before.
    passes: int
    is_copy: bool

    def call(self, reader: UserCall) -> UserCall:
        """The line that made the weight, in the function that also leads to its `reader`."""
        stack = parted(self.stack, reader.stack)
        return UserCall("", stack[-1].location, stack=stack) if stack else reader


class Births:
    def __init__(self) -> None:
        # The `Birth` of each parameter that was made while this watched.
        self.of = WeakIdKeyDictionary()
        # The parameters whose values come from a file or from another model.
        self.loaded = WeakIdKeyDictionary()
        self.passes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        _watching.append(self)
        try:
            with _patches.applied():
                yield
        finally:
            _watching.remove(self)


def _wrap_new(original: Any) -> Any:
    def __new__(kind: type, *args: Any, **kwargs: Any) -> Any:
        parameter = original.__func__(kind, *args, **kwargs)
        callers = {frame.f_code.co_name for frame in running_frames()}
        for births in _watching:
            births.of[parameter] = Birth(user_stack(), births.passes, "__deepcopy__" in callers)
            if not callers.isdisjoint(_LOADERS):
                births.loaded[parameter] = None
        return parameter

    return staticmethod(__new__)


def _wrap_load_state_dict(original: Any) -> Any:
    def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        missing = set(getattr(result, "missing_keys", ()))
        for births in _watching:
            births.loaded.update(
                (w, None) for k, w in module.named_parameters() if k not in missing
            )
        return result

    return load_state_dict


_watching: list[Births] = []
_patches = Patches()
_patches.add(nn.Parameter, "__new__", _wrap_new)
_patches.add(nn.Module, "load_state_dict", _wrap_load_state_dict)
