"""The process's file descriptors: how many there are, and how to tell that they ran out."""

import errno
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from asyncpipe.core.backoff import backoff

T = TypeVar("T")

ADVICE = "the process is out of file descriptors: close some files, or raise `ulimit -n`"

_CODES = (errno.EMFILE, errno.ENFILE)
_TEXT = "Too many open files"
_UNLIMITED = 1 << 20
_RETRIES = 8
_FIRST_DELAY, _LONGEST_DELAY = 0.02, 1.0


def limit() -> int:
    """How many this process may have open."""
    if sys.platform == "win32":
        return 8192  # The C runtime's limit.
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if 0 <= soft < _UNLIMITED else _UNLIMITED


def free() -> int:
    """About how many more it could open now."""
    try:
        return limit() - len(os.listdir("/dev/fd"))
    except OSError as error:
        return 0 if error.errno in _CODES else limit()


def is_out_of_descriptors(error: BaseException) -> bool:
    """Whether `error` is EMFILE or ENFILE, or was caused by one."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (link := pending.pop()) is None or id(link) in seen:
            continue
        seen.add(id(link))
        if isinstance(link, OSError) and link.errno in _CODES:
            return True
        # obstore keeps only the text, and so do errors that sum up several failed connections.
        is_io = isinstance(link, OSError) or type(link).__module__.startswith("obstore")
        if is_io and _TEXT in str(link):
            return True
        pending += link.__cause__, link.__context__
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions
    return False


def check() -> None:
    """Raises if none is left. For use around code that takes EMFILE for "not found"."""
    os.close(os.open(os.devnull, os.O_RDONLY))


def retrying(opener: Callable[..., T], *args: Any) -> T:
    """Call `opener`, and again for a few seconds while no descriptor is free. This blocks."""
    failures = 0
    while True:
        try:
            return opener(*args)
        except OSError as error:
            failures += 1
            if error.errno not in _CODES or failures > _RETRIES:
                raise
        time.sleep(backoff(failures, _FIRST_DELAY, _LONGEST_DELAY))
