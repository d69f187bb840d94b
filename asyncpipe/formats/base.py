"""What a stream format is: a generator that takes bytes from a `Source` and yields records.

It yields None when it needs more bytes. Neither its records nor their positions may depend on
where the blocks were cut, so each format has a plain path that reads one record across blocks,
and a bulk path that must agree with it.

A format whose library works without the GIL sets `parses_off_loop`, only finds where records end,
and yields a `Job` for the rest.
"""

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from asyncpipe.core.blocks import Block
from asyncpipe.formats import compression

T = TypeVar("T")

MAX_RECORD_SIZE = 256 << 20
PARSE_BYTES = 512 << 10  # The most that is parsed before the loop runs other tasks.
BULK_BELOW = 16 << 10  # Larger records are too few in a block to repay NumPy's overhead.

_NOTHING = memoryview(b"")
_LINE_FEED = re.compile(b"\n")


class Position(NamedTuple):
    """How many bytes, after inflation, and how many lines lie before a place in a file."""

    offset: int = 0
    line: int = 0


class Records(NamedTuple):
    """`ends[i]` and `lines[i]` are the position just past `items[i]`."""

    items: Block
    ends: Any
    lines: Any = None


@dataclass(frozen=True, slots=True)
class Fault:
    """A record that cannot be read. If it is skipped, the parser goes on as well as it can."""

    cause: str
    offset: int
    line: int | None = None
    record: Any = None
    last: bool = False  # The framing is lost, so the file ends here.
    error: Exception | None = None  # Raised by a function of the user's, and passed on as it is.
    fatal: bool = False  # Records before it were wrong too, so skipping it would not help.


class Job(NamedTuple):
    """The parsing of some records, which may run on any thread while the parser goes on.

    What `run` returns is iterated on the loop, so it can put off making Python objects until they
    are wanted. Each step of it must be short.
    """

    run: Callable[[], Iterable[Records | Fault]]
    records: int
    nbytes: int  # Of their text.


Output = Records | Fault | Job
Parse = Generator[Output | None, None, T]


class Source:
    """The bytes that have arrived and are not yet parsed.

    A view is never longer than `limit`, so a record that lies within one needs no size check.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.view = _NOTHING
        self.offset = 0  # Of the start of the view.
        self.ended = False
        self.resume_at = 0  # The reader may move `offset` up to here by seeking.

    def advance(self, count: int) -> None:
        self.view = self.view[count:]
        self.offset += count

    def fill(self) -> Parse[bool]:
        """Wait until there is something in view; False at the end of the file."""
        while not self.view and not self.ended:
            yield None
        return bool(self.view)

    def take(self, count: int) -> Parse[bytes]:
        """The next bytes, copied once; fewer only at the end of the file."""
        parts = []
        while count and (self.view or (yield from self.fill())):
            parts.append(part := self.view[:count])
            count -= len(part)
            self.advance(len(part))
        return b"".join(parts)

    def take_line(self) -> Parse[bytes | None]:
        """Up to and with the next LF, or None, stopping short of that LF, if it is too far off."""
        parts, size = [], 0
        while (yield from self.fill()):
            found = _LINE_FEED.search(self.view)
            size += found.start() if found else len(self.view)
            if size > self.limit:
                return None
            parts.append(part := self.view[: found.end()] if found else self.view)
            self.advance(len(part))
            if found:
                break
        return b"".join(parts)

    def skip_line(self) -> Parse[None]:
        found = None
        while not found and (yield from self.fill()):
            found = _LINE_FEED.search(self.view)
            self.advance(found.end() if found else len(self.view))

    def skip_to(self, offset: int) -> Parse[None]:
        while self.offset < offset and (self.view or (yield from self.fill())):
            self.advance(min(len(self.view), offset - self.offset))

    def resume(self, start: Position) -> Parse[None]:
        self.resume_at = start.offset
        yield from self.skip_to(start.offset)

    def too_large(self, what: str) -> str:
        return (
            f"{what} is over the limit of {self.limit:,} bytes for one record. "
            "If the file is sound, raise max_record_size="
        )


class Format:
    """Holds a reader's checked arguments, and nothing about any one file."""

    kind: str
    # At a time: more would fall out of the CPU cache before they are used.
    most_records, most_bytes = 2048, PARSE_BYTES
    encoding = "utf-8"  # Anything else is turned into UTF-8 before `parse` sees it.
    content: tuple[Any, ...] = ()  # The user's functions. With any, `parse` runs on a thread.
    parses_off_loop = False  # Beyond a small file, `parse` and its jobs run ahead on threads.
    # What may stand for the rest of a file after any record, to spare reading the next one.
    ending: bytes | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that decide the records."""
        return {}

    def codec(self, head: bytes) -> str | None:
        """The compression of a file that starts with these bytes."""
        return compression.recognise(head)

    def for_batches(self) -> "Format":
        """The same records, where they will only be moved and stacked."""
        return self

    def parse_tiny(self, data: bytes) -> Records | None:
        """A whole file of a few records, if there is a quicker way than `parse` and no doubt."""
        return None

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        raise NotImplementedError


def run_jobs(outputs: Iterable[Output | None]) -> Iterator[Records | Fault | None]:
    """A parser's outputs, with each job run in its place."""
    for output in outputs:
        if isinstance(output, Job):
            yield from output.run()
        else:
            yield output


def parse_bytes(
    form: Format, data: bytes, start: Position, limit: int | None = None, url: str = ""
) -> Iterator[Records | Fault]:
    """The records of `data`, which stands at `start` in a file that ends with it."""
    source, rest = Source(limit or len(data)), memoryview(data)
    source.offset, step = start.offset, min(form.most_bytes, source.limit)
    for output in run_jobs(form.parse(source, start, url)):
        if output is None:
            source.view, source.ended, rest = rest[:step], not rest, rest[step:]
        else:
            yield output


def sift(items: list[Any], ends: Any, lines: Any = None) -> Iterator[Records | Fault]:
    """The runs of records in `items`, and the faults that stand between them."""
    first = 0
    for stop in [*(i for i, item in enumerate(items) if type(item) is Fault), len(items)]:
        if stop > first:
            run = slice(first, stop)
            yield Records(items[run], ends[run], None if lines is None else lines[run])
        yield from items[stop : stop + 1]
        first = stop + 1


def excerpt(text: str | bytes) -> str:
    """The start of a value, quoted for an error message."""
    shown = text[:60] if isinstance(text, str) else text[:60].decode(errors="replace")
    return repr(shown.rstrip("\r\n")) + ("..." if len(text) > 60 else "")
