"""WebDataset: a tar archive in which neighbouring files with one key make a sample."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import eq, itemgetter
from typing import Any

from asyncpipe.core.errors import FormatError
from asyncpipe.elements.fields import as_dicts
from asyncpipe.formats import tar
from asyncpipe.formats.base import BULK_BELOW, Fault, Format, Parse, Position, Records, Source
from asyncpipe.formats.member_values import decoded
from asyncpipe.formats.split_samples import SplitFinder

_CUT = "the archive stops before its end marker, so the file was cut short"
_SPLIT = (
    "the members of the sample {key!r} are not next to each other, so it was read in parts. "
    "Write the archive in order of name, as `tar --sort=name` does"
)
# Reading these would need other parts of the archive, which a resumed run has not seen.
_UNREADABLE = {
    tar.SPARSE: "a sparse file. Write the archive without --sparse",
    tar.HARD_LINK: "a hard link to another member. Write the archive with --hard-dereference",
    tar.SYMBOLIC_LINK: "a symbolic link. Write the archive with --dereference",
}
_ZEROS = bytes(tar.BLOCK)
_MOST_METADATA = 1 << 20
_MOST_TO_LEARN_FROM = 64
_NOT_A_KEY = re.compile(r"\.[^/\0]*\0|/\0")


class WebDataset(Format):
    kind = "read_webdataset"
    ending = bytes(2 * tar.BLOCK)  # A sample is otherwise known to be whole only at the next one.

    def __init__(self, decode: bool = False) -> None:
        self._decode = decode

    @property
    def settings(self) -> dict[str, Any]:
        return {"decode": True} if self._decode else {}

    def parse(self, source: Source, start: Position, url: str) -> Parse[None]:
        yield from source.resume(start)
        samples = _Samples(source, url, self._decode)
        count, odd = 0, 0
        try:
            while True:
                small = source.offset - start.offset <= count * BULK_BELOW
                # An archive whose headers never suit the scan is not scanned at every member.
                if small and odd < 4 and samples.next_size is None and len(source.view) > 8192:
                    members = tar.scan(source.view, source.offset)
                    odd = 0 if members else odd + 1
                    if members:
                        count += len(members.names)
                        yield from samples.add_many(members)
                        source.advance(samples.offset - source.offset)
                header = yield from source.take(tar.BLOCK)
                if header == _ZEROS:
                    break
                count += 1
                odd *= count % 256 > 0
                yield from _read_member(source, header, samples)
            yield from _read_padding(source)
            yield from samples.finish()
        except FormatError as error:
            yield Fault(str(error), samples.offset, last=True)
        except _Split as split:
            yield Fault(_SPLIT.format(key=split.key), split.end, last=True, fatal=True)


class _Split(Exception):
    def __init__(self, key: str, end: int) -> None:
        self.key, self.end = key, end


def _read_member(source: Source, header: bytes, samples: "_Samples") -> Parse[None]:
    if len(header) < tar.BLOCK:
        raise FormatError(_CUT)
    name, kind, size = tar.read_header(header)
    if kind in tar.FILES and samples.next_size is not None:
        size, samples.next_size = samples.next_size, None
    end = source.offset + tar.padded(size)
    if kind in (tar.PAX, tar.LONG_NAME) and size > _MOST_METADATA:
        raise FormatError(f"an extended header claims {size:,} bytes")
    if kind in (tar.PAX, tar.LONG_NAME) or size <= source.limit:
        content = yield from source.take(size)
        yield from source.skip_to(end)
        if source.offset == end:
            yield from samples.add(tar.Members([name], [kind], [content], [end]))
    else:
        yield from samples.add(tar.Members([name], [kind], [b""], [end]), unread=size)
        yield from source.skip_to(end)
    if source.offset < end:
        raise FormatError(f"the archive stops inside {name!r}, so the file was cut short")


def _read_padding(source: Source) -> Parse[None]:
    while (yield from source.fill()):
        if bytes(source.view).count(0) < len(source.view):
            raise FormatError(
                "more data follows a block of zeros. A header was wiped, or archives were joined "
                "with cat, which needs `tar --concatenate`"
            )
        source.advance(len(source.view))


def _key_length(name: str) -> int:
    """0 for a name with no suffix, or a hidden one, such as the ._ files of macOS."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    return dot if dot > base else 0


def _first_sample(members: tar.Members) -> tuple[int, int]:
    """Where the first whole sample starts, and how many members it has; (0, 0) if unclear."""
    starts, key = [], None
    for index, name in enumerate(members.names[:_MOST_TO_LEARN_FROM]):
        if members.kinds[index] == tar.FILE and (stem := name[: _key_length(name)]) != key:
            if not stem:
                break
            starts.append(index)
            key = stem
            if len(starts) == 3:
                return starts[1], starts[2] - starts[1]
    return 0, 0


def _regular_columns(
    members: tar.Members, start: int, stop: int, period: int
) -> tuple[list[str], dict[str, list[bytes]], list[int]] | None:
    """The keys, fields and ends of these members, if all their samples are like the first."""
    names, kinds, contents, ends = members
    if kinds[start : stop - period] != kinds[start + period : stop]:
        return None
    length = _key_length(names[start])
    suffix = len(names[start]) - length
    keys = [name[:-suffix] for name in names[start:stop:period]]
    listed = "\0".join(keys) + "\0"
    if "" in keys or _NOT_A_KEY.search(listed) or any(map(eq, keys, keys[1:])):
        return None
    fields: dict[str, list[bytes]] = {}
    for first in range(start, start + period):
        column, ending = slice(first, stop, period), names[first][length:]
        if kinds[first] == tar.PAX and not tar.amends(b"\0".join(contents[column])):
            continue
        field = ending[1:].lower()
        plain = kinds[first] == tar.FILE and ending.startswith(".") and "/" not in ending
        if not plain or field in (*fields, "__key__", "__url__"):
            return None
        if listed.replace("\0", ending + "\0") != "\0".join(names[column]) + "\0":
            return None
        fields[field], last = contents[column], column
    return keys, fields, ends[last]


def _fields_of(item: dict[str, Any] | Fault) -> tuple[str, ...]:
    return () if isinstance(item, Fault) else tuple(item)


class _Samples:
    """Groups members. A sample is complete only once another key, or the end, has been seen."""

    def __init__(self, source: Source, url: str, decode: bool) -> None:
        self.offset = source.offset  # Of the next member.
        self.next_size: int | None = None
        self._source = source
        self._url = url
        self._decode = decode
        self._splits = SplitFinder()
        self._next_name: str | None = None
        self._next_sparse = False
        self._key: str | None = None
        self._sample: dict[str, Any] | None = None  # None also while a bad one is passed over.
        self._room = 0
        self._end = 0

    def add_many(self, members: tar.Members) -> Iterator[Records | Fault]:
        """Like `add`, but samples that all have the same members are made column by column."""
        start, period = _first_sample(members)
        stop = period and len(members.names) - (len(members.names) - start) % period
        columns = _regular_columns(members, start, stop, period) if stop > start else None
        if columns is None:
            yield from self.add(members)
            return
        yield from self.add(members.part(0, start))
        if self.next_size is not None:
            return
        if self._amended or self._key == columns[0][0]:
            yield from self.add(members.part(start, None))
            return
        keys, fields, ends = columns
        rows = as_dicts(
            ["__key__", "__url__", *fields], [keys, [self._url] * len(keys), *fields.values()]
        )
        yield from self.finish()
        # More members of the last sample may follow.
        self._key, self._sample, self._end = keys[-1], rows.pop(), ends.pop()
        self._room = self._source.limit - sum(len(column[-1]) for column in fields.values())
        self.offset = members.ends[stop - 1]
        if rows:
            yield from self._deliver_alike(keys[:-1], rows, ends)
        yield from self.add(members.part(stop, None))

    def add(self, members: tar.Members, unread: int = 0) -> Iterator[Records | Fault]:
        """Takes all members, or those up to one that changes the size of the next.

        `unread` is the size of a lone member that was too large to read.
        """
        done: list[Any] = []
        ends: list[int] = []
        key, sample, room, end, stop = self._key, self._sample, self._room, self._end, self.offset
        url, limit, usual = self._url, self._source.limit - unread, tar.FILE
        amended, damage = self._amended, None
        for name, kind, content, past in zip(*members, strict=True):
            begin, stop, problem = stop, past, None
            if kind != usual or amended:
                try:
                    name, problem = self._amend(name, kind, content)
                except FormatError as error:
                    damage, stop = error, begin
                    break
                if self.next_size is not None:
                    break
                amended = self._amended
            if not (dot := _key_length(name)):
                continue
            if (stem := name[:dot]) != key:
                if sample is not None:
                    done.append(sample)
                    ends.append(end)
                key, room = stem, limit
                sample = {"__key__": stem, "__url__": url}
            elif sample is None:
                continue
            elif unread:
                room = -1
            field = name[dot + 1 :].lower()
            room -= len(content)
            if field in sample or room < 0 or problem:
                done.append(Fault(self._cause(name, room, problem), begin, record=sample))
                ends.append(past)
                sample = None
            else:
                sample[field] = content
                end = past
        self._key, self._sample, self._room, self._end, self.offset = key, sample, room, end, stop
        yield from self._deliver(done, ends)
        if damage is not None:
            raise damage

    def finish(self) -> Iterator[Records | Fault]:
        if self._sample is not None:
            yield from self._deliver_alike([self._sample["__key__"]], [self._sample], [self._end])

    def _deliver(self, done: list[Any], ends: list[int]) -> Iterator[Records | Fault]:
        """`done` has complete samples and faults."""
        first = 0
        for fields, run in groupby(done, _fields_of):
            items = list(run)
            if fields:
                keys = list(map(itemgetter("__key__"), items))
                yield from self._deliver_alike(keys, items, ends[first : first + len(items)])
            else:
                yield from items
            first += len(items)

    def _deliver_alike(
        self, keys: list[str], rows: list[dict[str, Any]], ends: list[int]
    ) -> Iterator[Records | Fault]:
        """For complete samples that all have the same fields."""
        split = self._splits.find(keys, rows[0])
        if sound := rows[:split]:
            yield from decoded(sound, ends) if self._decode else [Records(sound, ends[:split])]
        if split is not None:
            raise _Split(keys[split], ends[split])

    @property
    def _amended(self) -> bool:
        return self._next_name is not None or self._next_sparse

    def _amend(self, name: str, kind: int, content: bytes) -> tuple[str, str | None]:
        """A member's full name, or "" if it is no file, and what it is if it cannot be read."""
        if kind == tar.PAX:
            self._next_name, self.next_size, self._next_sparse = tar.read_pax(content)
        elif kind == tar.LONG_NAME:
            self._next_name = tar.decode_name(content)
        elif kind in tar.FILES or kind in tar.NO_CONTENT or kind == tar.SPARSE:
            name = self._next_name or name
            problem = _UNREADABLE.get(tar.SPARSE if self._next_sparse else kind)
            self._next_name, self.next_size, self._next_sparse = None, None, False
            if problem or kind not in tar.NO_CONTENT:
                return name, problem
        return "", None

    def _cause(self, name: str, room: int, problem: str | None) -> str:
        if problem:
            return f"{name!r} is stored as {problem}"
        if room < 0:
            return self._source.too_large(f"the sample with {name!r}")
        return f"{name!r} gives its sample a field that it already has"
