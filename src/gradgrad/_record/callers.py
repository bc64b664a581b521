"""What the calling code is about to do: with an attribute that it reads, or with an error."""

import dis
import inspect
from functools import lru_cache
from itertools import dropwhile, islice
from types import CodeType

from gradgrad._ir.location import running_frames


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


def may_be_caught(outermost: CodeType) -> bool:
    """Whether an error raised here would meet a `try` or a `with` before it left `outermost`."""
    for frame in running_frames():
        if frame.f_code is outermost:
            return False
        is_ours = frame.f_globals.get("__name__", "").startswith("gradgrad.")
        if not is_ours and any(frame.f_lasti in span for span in _guarded_spans(frame.f_code)):
            return True
    return True


@lru_cache(1024)
def _guarded_spans(code: CodeType) -> list[range]:
    return [range(each.start, each.end) for each in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
