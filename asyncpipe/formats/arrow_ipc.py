"""Arrow IPC files (Feather) and streams. A few messages at a time go to pyarrow as one stream.

A group is a record batch. In a file it goes by its number, and in a stream by the offset just past
the batch before.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, chain
from typing import Any, NamedTuple

import pyarrow as pa

from asyncpipe.core.errors import FormatError
from asyncpipe.formats import compression, ranges
from asyncpipe.formats.arrow_columns import DAMAGE, Columns
from asyncpipe.formats.arrow_messages import (
    BATCH,
    DICTIONARY,
    SCHEMA,
    Message,
    message_at,
    parse_footer,
)
from asyncpipe.formats.arrow_sizes import fixed_size
from asyncpipe.formats.base import MAX_RECORD_SIZE
from asyncpipe.formats.partitions import Partition
from asyncpipe.formats.ranges import Fetcher, InTurn, Pieces, Sequential
from asyncpipe.formats.tables import (
    TEXT_OVERHEAD,
    Decoder,
    Extent,
    Limits,
    Lost,
    Merged,
    Rows,
    problem_of,
    without_first,
)

_MAGIC = b"ARROW1"
_HEAD, _TAIL = 8 << 10, 32 << 10  # These hold most schemas and footers.
_BLOCK = 2 << 20
_RUN_BYTES, _RUN_BATCHES = 2 << 20, 1024  # The most that is decoded together.
_SMALL_BATCH = 512 << 10  # Smaller ones are cheaper to join than to handle one by one.
_SMALL_DICTIONARIES = 256 << 10
_HEADERS_AT_ONCE = 64
_RECORDS_A_BATCH = 4  # A batch is decoded whole, so it may be only so many times a row's limit.
_OTHER_FORMATS = {
    b"{": "it is JSON. For a folder that Hugging Face saved, write folder/data-*.arrow",
    b"PAR1": "it is a Parquet file: use read_parquet",
    b"FEA1": "it is in version 1 of Feather, which is not Arrow IPC: save it again as version 2",
}


class _Batch(NamedTuple):
    group: int
    following: int  # The next group.
    message: Message
    dictionaries: tuple[Message, ...]  # Those that it may refer to.


def open_arrow(
    file: Fetcher, columns: list[str] | None, partitions: Mapping[str, Partition]
) -> Decoder:
    start = Sequential(file, 0, file.size, _HEAD, 0)
    head = bytes(start.read(0, min(file.size, compression.HEAD_SIZE)))
    if head.startswith(_MAGIC):
        return _File(file, columns, partitions)
    if codec := compression.recognise(head):
        raise FormatError(f"it is compressed as a whole, with {codec}: inflate it first")
    try:
        first = message_at(start.read, 0)
    except FormatError:
        first = 0
    if isinstance(first, int) or first.kind != SCHEMA:
        causes = (cause for magic, cause in _OTHER_FORMATS.items() if head.startswith(magic))
        raise FormatError(next(causes, "it is not an Arrow IPC file or stream"))
    return _Stream(bytes(start.read(0, first.stop)), columns, partitions)


class _Arrow(Decoder):
    def __init__(
        self, opening: bytes, columns: list[str] | None, partitions: Mapping[str, Partition]
    ) -> None:
        """`opening` is the message with the schema."""
        self._opening = opening
        self.small_dictionaries: dict[int, list[Any]] = {}  # The latest, for the next read.
        self._schema = schema = pa.ipc.open_stream(opening).schema
        self._columns = Columns(schema, columns, partitions)
        # With none, pyarrow would read them all.
        self._fields = sorted(map(schema.names.index, self._columns.stored)) or [0]
        self.width = len(self._fields)
        types = schema.types
        plain = [types[n] for n in self._fields if pa.types.is_primitive(types[n])]
        self._objects = self.width - len(plain)
        self._plain_bytes = sum(map(fixed_size, plain))

    def _batches(self, file: Fetcher, source: Sequential, group: int, stop: int | None) -> Any:
        """An iterator of each `_Batch` from `group` on."""
        raise NotImplementedError

    def _span(self, file: Fetcher, group: int, stop: int | None) -> tuple[int, int]:
        """The bytes in which those batches lie."""
        raise NotImplementedError

    def _headers(self, file: Fetcher) -> Iterator[_Batch]:
        """Every batch, with as little reading as can be."""
        raise NotImplementedError

    def extents(self, file: Fetcher, wanted: Callable[[int], int]) -> Iterator[Extent]:
        run, least = None, wanted(file.size)
        try:
            for group, following, message, _ in self._headers(file):
                weight = message.stop - message.body
                if not self._objects:
                    weight = self._plain_bytes * message.rows
                elif message.compressed is not None:  # A guess, since only its body would tell.
                    weight = max(3 * weight, 8 * message.values)
                weight += TEXT_OVERHEAD * self._objects * message.rows
                first, _, rows, before = run or (group, 0, 0, 0)
                run = Extent(first, following, rows + message.rows, before + weight)
                if run.weight >= least:
                    yield run
                    run = None
        except DAMAGE:
            yield from [run] if run else []
            raise
        yield from [run] if run else []

    def read(
        self, file: Fetcher, limits: Limits, group: int, given: int, stop: int | None = None
    ) -> Iterator[Rows | Lost]:
        return without_first(given, self._read(file, limits, group, stop))

    def _read(
        self, file: Fetcher, limits: Limits, group: int, stop: int | None
    ) -> Iterator[Rows | Lost]:
        source = Sequential(file, *self._span(file, group, stop), _BLOCK, file.share)
        run = _Run(self, file, limits)
        try:
            for batch in self._batches(file, source, group, stop):
                yield from run.add(source, batch)
                group = batch.following
        except DAMAGE as error:
            yield from run.decode()
            problem = problem_of(error)
            if isinstance(problem, str):
                problem += ". The rest of the file is not read"
            yield Lost(group, 0, 0, problem)
        else:
            yield from run.decode()

    def decode(
        self, file: Fetcher, group: Merged, pieces: list[Any], limits: Limits
    ) -> Iterable[Any]:
        """The rows and faults of some whole messages."""
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=self._fields)
        pieces = [self._opening, *pieces]
        is_small = sum(map(len, pieces)) < _SMALL_BATCH * len(group.groups)
        # To join many small pieces costs less than a call from pyarrow for each part of each.
        source = pa.py_buffer(ranges.joined(file, pieces)) if is_small else InTurn(file, pieces)
        table = pa.ipc.open_stream(source, options=options).read_all()
        table.validate(full=True)  # pyarrow trusts the offsets in a file.
        outputs: list[Rows | Lost] = []
        start = 0
        if is_small:
            table = table.combine_chunks()
        for batch in table.to_batches():
            outputs += self._columns.pieces(Rows(group, start, batch), limits)
            start += len(batch)
        return outputs


class _Run:
    """Neighbouring batches that wait to be decoded together."""

    def __init__(self, decoder: _Arrow, file: Fetcher, limits: Limits) -> None:
        self._decoder, self._file, self._limits = decoder, file, limits
        self._batches: list[tuple[_Batch, list[Any]]] = []
        self._size = 0
        self._dictionaries: dict[int, list[Any]] = {}  # By where each starts.

    def add(self, source: Sequential, batch: _Batch) -> Iterator[Rows | Lost]:
        if self._batches and self._batches[0][0].dictionaries is not batch.dictionaries:
            yield from self.decode()
        try:
            if not self._batches:
                self._load_dictionaries(batch.dictionaries)
            pieces, size = self._load(source, batch.message)
        except _TooLarge as error:
            yield from self.decode()
            yield Lost(batch.group, 0, batch.message.rows, str(error))
            return
        if self._size + size > _RUN_BYTES or len(self._batches) == _RUN_BATCHES:
            yield from self.decode()
        self._batches.append((batch, pieces))
        self._size += size
        del pieces
        if 2 * self._size > _RUN_BYTES:
            yield from self.decode()

    def _load_dictionaries(self, messages: tuple[Message, ...]) -> None:
        known = self._decoder.small_dictionaries | self._dictionaries
        missing = [each for each in messages if each.start not in known]
        self._check(sum(each.stop - each.start for each in missing))
        pieces = Pieces(self._file, ranges.merged((each.start, each.stop) for each in missing))
        for each in missing:
            known[each.start] = self._inflatable([pieces.read(each.start, each.stop)], each)[0]
        self._dictionaries = {each.start: known[each.start] for each in messages}
        if sum(each.stop - each.start for each in messages) < _SMALL_DICTIONARIES:
            self._decoder.small_dictionaries = self._dictionaries

    def _load(self, source: Sequential, message: Message) -> tuple[list[Any], int]:
        self._check(message.stop - message.body)
        return self._inflatable(source.views(message.start, message.stop), message)

    def _inflatable(self, pieces: list[Any], message: Message) -> tuple[list[Any], int]:
        """A message's bytes and their size once they are inflated, if that is within the limit."""
        if message.compressed is None:
            return pieces, message.stop - message.body
        whole = pieces[0] if len(pieces) == 1 else memoryview(ranges.joined(self._file, pieces))
        self._check(size := message.inflated_size(whole[message.body - message.start :]))
        return [whole], size

    def _check(self, size: int) -> None:
        if size > (most := _RECORDS_A_BATCH * max(self._limits.row, MAX_RECORD_SIZE)):
            raise _TooLarge(
                f"the batch takes {size:,} bytes, and at most {most:,} are decoded at once. Write "
                f"smaller batches, or raise max_record_size= to {size // _RECORDS_A_BATCH + 1}"
            )

    def decode(self) -> Iterable[Rows | Lost]:
        batches, self._batches, self._size = self._batches, [], 0
        return self._decoded(batches) if batches else ()

    def _decoded(self, batches: list[tuple[_Batch, list[Any]]]) -> Iterable[Rows | Lost]:
        first = batches[0][0]
        parts = [*self._dictionaries.values(), *(pieces for _, pieces in batches)]
        starts = accumulate((batch.message.rows for batch, _ in batches[:-1]), initial=0)
        group = Merged([batch.group for batch, _ in batches], list(starts))
        try:
            pieces = list(chain.from_iterable(parts))
            return self._decoder.decode(self._file, group, pieces, self._limits)
        except DAMAGE as error:
            if len(batches) == 1:
                return [Lost(first.group, 0, first.message.rows, str(error))]
        return [output for batch in batches for output in self._decoded([batch])]


class _TooLarge(FormatError):
    pass


def _expected(kind: int, found: Message | int) -> Message:
    if isinstance(found, int) or found.kind != kind:
        raise FormatError("something else stands where a record batch or a dictionary should")
    return found


class _File(_Arrow):
    """The footer says where each message is."""

    def __init__(
        self, file: Fetcher, columns: list[str] | None, partitions: Mapping[str, Partition]
    ) -> None:
        tail = ranges.read(file, max(0, file.size - _TAIL), file.size)
        size = int.from_bytes(tail[-10:-6], "little") + 10
        if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
            raise FormatError("there is no Arrow footer: the file was cut short")
        if size > len(tail):
            tail = ranges.read(file, file.size - size, file.size - len(tail)) + tail
        footer = parse_footer(tail[-size:-10])
        super().__init__(footer.schema, columns, partitions)
        self._places = footer.batches
        self._edges = sorted([file.size - size, *(start for start, _ in footer.batches)])
        self._dictionaries = tuple(_messages(file, DICTIONARY, footer.dictionaries))

    def place(self, group: int, row: int) -> str:
        return f"record batch {group}" + (f", row {row}" if row else "")

    def _span(self, file: Fetcher, group: int, stop: int | None) -> tuple[int, int]:
        starts = [start for start, _ in self._places[group:stop]] or [0]
        following = bisect_right(self._edges, max(starts), hi=len(self._edges) - 1)
        return max(0, min(starts)), self._edges[following]

    def _batches(self, file: Fetcher, source: Sequential, group: int, stop: int | None) -> Any:
        for number, (start, _) in enumerate(self._places[group:stop], group):
            message = _expected(BATCH, message_at(source.read, start))
            yield _Batch(number, number + 1, message, self._dictionaries)

    def _headers(self, file: Fetcher) -> Iterator[_Batch]:
        for number, message in enumerate(_messages(file, BATCH, self._places)):
            yield _Batch(number, number + 1, message, ())


def _messages(file: Fetcher, kind: int, places: list[ranges.Range]) -> Iterator[Message]:
    for first in range(0, len(places), _HEADERS_AT_ONCE):
        some = places[first : first + _HEADERS_AT_ONCE]
        if not all(0 <= start < stop <= file.size for start, stop in some):
            raise FormatError("the footer places a message beyond the data")
        pieces = Pieces(file, ranges.merged(some))
        yield from (_expected(kind, message_at(pieces.read, start)) for start, _ in some)


class _Stream(_Arrow):
    """Each message says where the next one is."""

    def __init__(
        self, opening: bytes, columns: list[str] | None, partitions: Mapping[str, Partition]
    ) -> None:
        super().__init__(opening, columns, partitions)
        self._is_coded = any(map(_has_dictionary, self._schema.types))
        self._lock = threading.Lock()
        self._known = {0: tuple[Message, ...]()}  # The dictionaries in force from each group on.
        self._known_until = 0

    def place(self, group: int, row: int) -> str:
        return f"offset {group or len(self._opening)}" + (f", row {row}" if row else "")

    def _span(self, file: Fetcher, group: int, stop: int | None) -> tuple[int, int]:
        return group, stop or file.size

    def _batches(self, file: Fetcher, source: Sequential, group: int, stop: int | None) -> Any:
        return self._walk(source, group, stop or file.size, self._dictionaries_at(file, group))

    def _headers(self, file: Fetcher) -> Iterator[_Batch]:
        return self._walk(Sequential(file, 0, file.size, _BLOCK // 2, file.share), 0, file.size, ())

    def _dictionaries_at(self, file: Fetcher, group: int) -> tuple[Message, ...]:
        """Any earlier message may have set one, so those are looked through, once."""
        if not self._is_coded:
            return ()
        with self._lock:
            if (start := self._known_until) < group:
                source = Sequential(file, start, group, _BLOCK // 2, file.share)
                latest = self._known[max(self._known)]
                for batch in self._walk(source, start, group, latest):
                    if batch.dictionaries is not latest:
                        latest = self._known[batch.following] = batch.dictionaries
                    self._known_until = batch.following
            return self._known[max(at for at in self._known if at <= group)]

    def _walk(
        self, source: Sequential, group: int, stop: int, dictionaries: tuple[Message, ...]
    ) -> Iterator[_Batch]:
        at = group or len(self._opening)
        while at < stop:
            message = message_at(source.read, at)
            if isinstance(message, int):
                if message < stop:
                    raise FormatError("there is more data after the end of the stream")
                return
            if (at := message.stop) > stop:
                raise FormatError("the file was cut short within a record batch")
            if message.kind == DICTIONARY:
                kept = (
                    d for d in dictionaries if message.extends or d.dictionary != message.dictionary
                )
                dictionaries = (*kept, message)
            else:
                yield _Batch(group, at, _expected(BATCH, message), dictionaries)
                group = at


def _has_dictionary(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    inner = (kind.field(i).type for i in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))
