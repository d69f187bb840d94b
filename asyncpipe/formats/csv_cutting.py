"""Cutting the rows below a header into slabs, each of which is one job.

Where a quoted cell ends may show only much later, and for a stray quote only at the end of the
file. The text up to there is held as it is, and then goes out in slabs like any other.
"""

from asyncpipe.formats.base import Fault, Job, Parse, Position, Source
from asyncpipe.formats.csv_body import Plan, SlabReader
from asyncpipe.formats.csv_quotes import Dialect, first_row_end
from asyncpipe.formats.csv_slab import find_rows

SLAB_BYTES = 1 << 20
_BACKLOG_BYTES = 256 << 10  # At a time, of text whose rows may be much shorter than was expected.


def read_slabs(source: Source, plan: Plan, rest: bytes, start: Position) -> Parse[None]:
    """`rest` is the text from `start` up to the view."""
    (offset, line), dialect = start, plan.layout.dialect
    # No row sees further than the limit, so none depends on how much has arrived.
    most = source.limit + len(b"\r\n")
    held: bytes | bytearray = rest  # Usually one view. A bytearray while it is far longer.
    while True:
        size = min(most, len(held) if len(held) <= 2 * SLAB_BYTES else _BACKLOG_BYTES)
        data, is_all = bytes(held[:size]), size == len(held)
        slab = find_rows(data, dialect, source.ended and is_all)
        if data and not slab.size:
            held = held if isinstance(held, bytearray) else bytearray(held)
            end = yield from _first_row(source, held, dialect, most)
            if end is None:
                cause = source.too_large("the row, which may have a quote that is never closed,")
                cause += ", and if quotes are plain text in it, pass quoted=False"
                yield Fault(cause, offset, line + 1, last=True)
                return
            data, is_all = bytes(held[:end]), False
            slab = find_rows(data, dialect, True)
        if slab.ends.size:
            reader = SlabReader(plan, slab, data, Position(offset, line))
            yield Job(reader.read, slab.ends.size, slab.size)
        if isinstance(held, bytearray):
            del held[: slab.size]
        else:
            held = held[slab.size :]
        offset, line = offset + slab.size, line + slab.line_count
        if is_all:
            if not (yield from source.fill()) and not held:
                return
            held = b"".join([held, source.view])
            source.advance(len(source.view))


def _first_row(source: Source, text: bytearray, dialect: Dialect, most: int) -> Parse[int | None]:
    """Adds to `text` until its first row ends, and tells where. None if not within `most` bytes."""
    while True:
        seen = text if len(text) <= most else text[:most]
        end = first_row_end(seen, dialect, source.ended and seen is text)
        if end is not None:
            return end
        if len(text) > most or (len(text) == most and (yield from source.fill())):
            return None
        # It is scanned again only each time that it has doubled.
        goal = min(2 * len(text), most)
        while len(text) < goal and (yield from source.fill()):
            text += (part := source.view[: most - len(text)])
            source.advance(len(part))
