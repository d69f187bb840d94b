"""Which trainer is calling.

Trainers tell only a `DataLoader` what they do with it. Lightning reads a batch before it names the
epoch, and Accelerate's `prepare` returns any other object without touching it. So a Loader finds
them on the call stack, once for each pass. No other module looks at frames.
"""

import sys
from types import FrameType
from typing import Any


def find_caller(packages: tuple[str, ...], *functions: str) -> dict[str, Any] | None:
    """The variables of the nearest caller in one of the packages that is one of the functions.

    A function is given by its qualified name, or as "Class." for any method of that class.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_qualname
        if name in functions or name[: name.rfind(".") + 1] in functions:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in packages:
                return dict(frame.f_locals)
        frame = frame.f_back
    return None
