import bz2
import gzip
import io
import lzma
import random
import sys
import zlib

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats.compression import Inflater, recognise

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def named_gzip(data):
    """With a file name in its header, as the gzip program writes."""
    buffer = io.BytesIO()
    with gzip.GzipFile("some name.txt", "wb", fileobj=buffer) as file:
        file.write(data)
    return buffer.getvalue()


CODECS = {"gzip": named_gzip, "zstd": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
each_codec = pytest.mark.parametrize("codec", CODECS)


def inflate(codec, blocks):
    inflater = Inflater(codec)
    for block in blocks:
        inflater.feed(block)
        while not inflater.hungry:
            yield inflater.inflate()
    inflater.finish()


@each_codec
def test_several_members_are_read_whole_however_they_are_cut(codec):
    data = b"".join(map(CODECS[codec], [b"one\ntw", b"", b"o\nthree\n"])) + bytes(4)
    assert recognise(data) == codec
    cuttings = [[data[:cut], data[cut:]] for cut in range(1, len(data))]
    for blocks in [*cuttings, [bytes([byte]) for byte in data]]:
        assert b"".join(inflate(codec, blocks)) == b"one\ntwo\nthree\n", blocks


@pytest.mark.parametrize("flags", range(0, 32, 2))
def test_a_gzip_header_with_optional_fields_may_be_cut_anywhere(flags):
    fields = {4: b"\6\0BC\2\0ab", 8: b"name\0", 16: b"comment\0"}
    header = b"\x1f\x8b\x08" + bytes([flags]) + bytes(6)
    header += b"".join(field for flag, field in fields.items() if flags & flag)
    header += zlib.crc32(header).to_bytes(4, "little")[: flags & 2]
    data = b"".join(header + gzip.compress(text)[10:] for text in (b"one\n", b"", b"two\n"))
    cuttings = [[data[:cut], data[cut:]] for cut in range(1, len(data))]
    for blocks in [*cuttings, [bytes([byte]) for byte in data]]:
        assert b"".join(inflate("gzip", blocks)) == b"one\ntwo\n", blocks


@each_codec
def test_an_unfinished_member_is_an_error(codec):
    data = CODECS[codec](b"one\ntwo\n")
    for size in range(1, len(data)):
        with pytest.raises(FormatError, match="cut short"):
            list(inflate(codec, [data, data[:size]]))


@each_codec
def test_output_comes_in_bounded_pieces(codec):
    sizes = [len(piece) for piece in inflate(codec, [CODECS[codec](bytes(3 << 20)) * 2])]
    assert (sum(sizes), max(sizes)) == (6 << 20, 1 << 20)


@each_codec
def test_a_cut_file_gives_whole_lines_and_then_an_error(write, codec):
    lines = [random.Random(i).randbytes(20).hex() for i in range(9000)]
    data = CODECS[codec]("\n".join(lines).encode())
    got = []
    with pytest.raises(FormatError, match=rf"a\.z, offset \d+: the {codec} data is unfinished"):
        got.extend(ap.read_lines(write(data[: len(data) * 3 // 4], "a.z")))
    assert got == lines[: len(got)]
    assert got or codec == "bz2"  # Its one block is larger than this file.


@each_codec
def test_junk_after_the_last_member(write, codec):
    got = []
    with pytest.raises(FormatError, match="damaged"):
        got.extend(ap.read_lines(write(CODECS[codec](b"a\n") + b"junk that is no member")))
    assert got == ["a"]


@pytest.mark.parametrize("read", [ap.read_lines, ap.read_jsonl, ap.read_csv])
def test_a_file_that_inflates_without_end(write, read):
    path = write(zstd.compress(b"x" * (16 << 20)) * 4000)
    with pytest.raises(FormatError, match=r"line 1: .*1,000,000 bytes.*max_record_size"):
        list(read(path, max_record_size=1_000_000))


def test_the_content_decides_and_not_the_name(write):
    assert list(ap.read_lines(write("BZh9 is text\n", "a.gz"))) == ["BZh9 is text"]
    assert list(ap.read_lines(write(gzip.compress(b"a\n"), "a.txt"))) == ["a"]
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0skip"
    assert list(ap.read_lines(write(skippable + zstd.compress(b"a\n")))) == ["a"]
