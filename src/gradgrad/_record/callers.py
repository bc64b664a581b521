"""What the calling code is about to do with an attribute that it reads."""

import dis
import inspect
from functools import lru_cache
from itertools import dropwhile, islice
from types import CodeType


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
