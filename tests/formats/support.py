"""Files in each format, and a way to run a parser over blocks that are cut at will."""

import io
import itertools
import struct
import tarfile

import numpy as np
from google_crc32c import value as crc32c

from asyncpipe.core.blocks import rows
from asyncpipe.formats.base import MAX_RECORD_SIZE, Fault, Position, Source, run_jobs


def parse(form, data, cuts=(), start=(0, 0), limit=MAX_RECORD_SIZE):
    """Each `(record, position)` and each fault, in order."""
    edges = sorted({0, *cuts, *range(0, len(data), limit), len(data)})
    blocks = (data[a:b] for a, b in itertools.pairwise(edges) if a < len(data))
    source, events = Source(limit), []
    for output in run_jobs(form.parse(source, Position(*start), "url")):
        if output is None:
            assert not source.view and not source.ended
            source.view = memoryview(next(blocks, b""))
            source.ended = not source.view
        elif isinstance(output, Fault):
            events.append(output)
        else:
            assert len(output.items) == len(output.ends) > 0
            for i, item in enumerate(rows(output.items)):
                line = 0 if output.lines is None else int(output.lines[i])
                events.append((comparable(item), (int(output.ends[i]), line)))
    return events


def comparable(value):
    """The same value, with the types and shapes of NumPy's parts spelled out."""
    if isinstance(value, np.ndarray | np.generic):
        assert isinstance(value, np.generic) or value.flags.writeable
        return type(value).__name__, value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return [comparable(item) for item in value] if isinstance(value, list) else value


def records(events):
    return [event[0] for event in events if not isinstance(event, Fault)]


def faults(events):
    return [event for event in events if isinstance(event, Fault)]


def check_any_cut(form, data, rng, *, every=1, **options):
    """Blocks cut anywhere, and a start after any record, change nothing. Gives the events."""
    whole = parse(form, data, **options)
    cuttings = [[cut] for cut in range(1, len(data), every)] + [range(0, len(data), every)]
    cuttings += [rng.sample(range(len(data) + 1), min(5, len(data))) for _ in range(5)]
    for cuts in cuttings:
        assert parse(form, data, cuts, **options) == whole, (data[:2000], cuts)
    for index, event in enumerate(whole):
        if not isinstance(event, Fault):
            rest = parse(form, data, [rng.randrange(len(data))], event[1], **options)
            assert rest == whole[index + 1 :], (data[:2000], event)
    return whole


def tar_of(members, format=tarfile.USTAR_FORMAT, **attributes):
    """`members` are `(name, content)`, or a TarInfo for what is no file."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size = len(member[1])
            for name, value in attributes.items():
                setattr(info, name, value)
            archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def masked_crc(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfrecord_of(payloads):
    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    return b"".join(
        length + masked_crc(length) + payload + masked_crc(payload)
        for length, payload in zip(lengths, payloads, strict=True)
    )


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example_of(features):
    """`features` maps a name to `(bytes, float or int, its values)`."""

    def encoded(kind, values):
        if kind is bytes:
            return field(1, b"".join(field(1, value) for value in values))
        packed = b"".join(struct.pack("<f", v) if kind is float else varint(v) for v in values)
        return field(2 if kind is float else 3, packed and field(1, packed))

    entries = (field(1, name.encode()) + field(2, encoded(*f)) for name, f in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))
