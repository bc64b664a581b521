"""Whose code makes the call that is being noted, and what it is about to do with the result."""

import dis
import inspect
from functools import lru_cache
from itertools import dropwhile, islice
from types import CodeType

from gradgrad._ir.location import is_user_file, running_frames


def is_users_call() -> bool:
    """Whether the user wrote the call, and not PyTorch or an operator of gradgrad."""
    for frame in running_frames():
        is_noting = frame.f_globals.get("__package__") == __package__
        if not is_noting and frame.f_code.co_name != "__torch_function__":
            return is_user_file(frame.f_code.co_filename)
    return False


def only_tests_for_none(attribute: str) -> bool:
    """Whether the nearest caller outside gradgrad is in the middle of `x.attribute is None`."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("gradgrad."):
        frame = frame.f_back
    return frame is not None and _is_such_a_test(frame.f_code, frame.f_lasti, attribute)


@lru_cache(256)
def _is_such_a_test(code: CodeType, offset: int, attribute: str) -> bool:
    rest = dropwhile(lambda each: each.offset < offset, dis.get_instructions(code))
    match [(each.opname, each.argval) for each in islice(rest, 3)]:
        case [("LOAD_ATTR", name), ("LOAD_CONST", None), ("IS_OP", _)]:
            return name == attribute
        case [("LOAD_ATTR", name), (jump, _), *_]:
            return name == attribute and jump.endswith(("_IF_NONE", "_IF_NOT_NONE"))
    return False
