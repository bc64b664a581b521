"""The kinds of place that hold Python state: how to read one, spell that, and undo a write."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING = _Missing()


class Place(NamedTuple):
    read: Callable[[Any, Any], Any]
    source: str  # With `{0}` for the owner and `{1}` for the key. It may raise for MISSING.
    restore: Callable[[Any, Any, Any], None] | None = None
    by_value: bool = False  # Each read makes a new object, to be compared with `==`.


def _item(owner: Any, key: Any) -> Any:
    # A `defaultdict` would make the entry.
    return dict.get(owner, key, MISSING) if isinstance(owner, dict) else owner.get(key, MISSING)


def _set_item(owner: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        owner.pop(key, None)
    else:
        owner[key] = value


def _index(owner: Any, index: int) -> Any:
    return owner[index] if -len(owner) <= index < len(owner) else MISSING


def _set_index(owner: Any, index: int, value: Any) -> None:
    if value is not MISSING and -len(owner) <= index < len(owner):
        owner[index] = value


def _set_length(owner: Any, key: None, length: int) -> None:
    # The entries are places of their own, and are put back after this.
    while len(owner) > length:
        owner.pop()
    owner.extend([None] * (length - len(owner)))


def _set_keys(owner: Any, key: None, keys: list[Any]) -> None:
    entries = {name: _item(owner, name) for name in keys}
    owner.clear()
    owner.update(entries)


def _set_members(owner: Any, key: None, members: set[Any]) -> None:
    owner.clear()
    owner.update(members)


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    setter: Any = type if isinstance(owner, type) else object
    if value is MISSING:
        setter.__delattr__(owner, name)
    else:
        setter.__setattr__(owner, name, value)


def _raw_attribute(owner: Any, name: str) -> Any:
    base = threading.local if issubclass(type(owner), threading.local) else object
    try:
        return base.__getattribute__(owner, name)
    except AttributeError:
        return MISSING


def _inherited(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _cell(function: Any, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return MISSING


def _set_cell(function: Any, index: int, value: Any) -> None:
    if value is MISSING:
        del function.__closure__[index].cell_contents
    else:
        function.__closure__[index].cell_contents = value


def _referent(reference: Any, key: None) -> Any:
    try:
        return reference.get() if type(reference) is ContextVar else reference()
    except LookupError:
        return MISSING


def _contents(array: Any, key: None) -> Any:
    if not hasattr(array, "tobytes"):
        return bytes(array)
    return getattr(array, "dtype", None), getattr(array, "shape", None), array.tobytes()


def _set_contents(array: Any, key: None, contents: Any) -> None:
    if hasattr(array, "dtype"):
        from numpy import frombuffer

        array[...] = frombuffer(contents[2], contents[0]).reshape(contents[1])


def _generator_state(generator: Any, key: None) -> Any:
    import pickle

    legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state() if legacy else generator.bit_generator.state)


def _set_generator_state(generator: Any, key: None, state: bytes) -> None:
    import pickle

    if hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def _scripted(module: Any, key: None) -> Any:
    """TorchScript keeps these in C++, and reads them where no frame shows it."""
    tensors = (*module.parameters(), *module.buffers())
    return [part.training for part in module.modules()], [*map(id, tensors)]


ITEM = Place(_item, "{0}[{1}]", _set_item)
INDEX = Place(_index, "{0}[{1}]", _set_index)
ATTRIBUTE = Place(_raw_attribute, "{0}.{1}", _set_attribute)
INHERITED = Place(_inherited, "{0}.{1}", _set_attribute)
CELL = Place(_cell, "{0}.__closure__[{1}].cell_contents", _set_cell)
REFERENT = Place(_referent, "")  # Of a weak reference or a context variable.
LENGTH = Place(lambda owner, key: len(owner), "len({0})", _set_length, by_value=True)
KEYS = Place(lambda owner, key: list(owner), "[*{0}]", _set_keys, by_value=True)
MEMBERS = Place(lambda owner, key: set(owner), "{0}", _set_members, by_value=True)
CONTENTS = Place(_contents, "", _set_contents, by_value=True)
SCRIPTED = Place(_scripted, "", by_value=True)
DRAWS = Place(_generator_state, "", _set_generator_state, by_value=True)

SEQUENCES = (list, tuple, deque)
