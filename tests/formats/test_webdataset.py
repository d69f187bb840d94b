import random
import shutil
import subprocess
import tarfile

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import tar
from asyncpipe.formats.webdataset import WebDataset
from tests.formats.support import check_any_cut, faults, parse, records, tar_of

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def sample(key, **fields):
    return {"__key__": key, "__url__": "url", **fields}


def numbered(count):
    return [(f"{i}.{suffix}", b"%d" % i) for i in range(count) for suffix in ("a", "b")]


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "target"
    return info


def restamped(data, at, changes):
    """With bytes of the header at `at` changed, and its checksum right again."""
    data = bytearray(data)
    for offset, content in (changes | {148: b" " * 8}).items():
        data[at + offset : at + offset + len(content)] = content
    data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)


@pytest.mark.parametrize("seed", range(9))
def test_samples_do_not_depend_on_blocks(seed):
    rng = random.Random(seed)
    members, expected = [], []
    for i in range(12):
        key = rng.choice(["", "./", "v1.2/", "é/", "long/" * 25]) + f"k{i}"
        # Content that looks like an archive must not lead the scan astray.
        contents = [b"", b"x", rng.randbytes(512), tar_of(numbered(1))[:1100]]
        suffixes = rng.sample(["txt", "JPG", "seg.png"], rng.randint(1, 3))
        fields = {suffix: rng.choice(contents) for suffix in suffixes}
        members += [(f"{key}.{suffix}", content) for suffix, content in fields.items()]
        expected.append(sample(key, **{suffix.lower(): c for suffix, c in fields.items()}))
    data = tar_of(members, FORMATS[seed % 3], mtime=1.5 if seed % 2 else 0)
    assert records(check_any_cut(WebDataset(), data, rng, every=509)) == expected


def test_a_block_may_end_at_any_byte():
    data = tar_of([*numbered(1), ("x" * 120 + ".a", b"1")], tarfile.PAX_FORMAT)[:5120]
    assert len(records(check_any_cut(WebDataset(), data, random.Random(0)))) == 2


def test_the_scan_takes_ordinary_members():
    members = tar.scan(memoryview(tar_of(numbered(20))), 0)
    assert list(zip(members.names, members.contents, strict=True)) == numbered(20)


@pytest.mark.parametrize("format", FORMATS)
def test_what_is_grouped_and_what_is_passed_over(format):
    members = [
        *numbered(8),
        special("dir.d", tarfile.DIRTYPE),
        ("dir.d/a.TXT", b"1"),
        ("dir.d/._a.txt", b"resource fork"),
        special("dir.d/link.txt", tarfile.SYMTYPE),
        special("dir.d/hard.txt", tarfile.LNKTYPE),
        ("README", b"no suffix"),
        ("dir.d/a.left.png", b"2"),
        ("b.txt", b"3"),
        ("dir.d/a.txt", b"4"),
    ]
    events = check_any_cut(WebDataset(), tar_of(members, format), random.Random(0), every=512)
    assert records(events)[8:] == [
        sample("dir.d/a", txt=b"1", **{"left.png": b"2"}),
        sample("b", txt=b"3"),
        sample("dir.d/a", txt=b"4"),
    ]


def test_samples_never_span_files(write):
    files = [write(tar_of([(f"a.{suffix}", b"")]), suffix) for suffix in "xy"]
    assert list(ap.read_webdataset(files)) == [
        {"__key__": "a", "__url__": file, suffix: b""}
        for file, suffix in zip(files, "xy", strict=True)
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {124: b"\x80" + (1).to_bytes(11)},
        {124: b"          1 "},
        {124: b"000000000001"},
        {4: b"left behind"},
        {156: b"\0"},
    ],
)
def test_unusual_headers(changes):
    data = tar_of(numbered(10))
    odd = restamped(data, 10 * 1024, changes)
    assert check_any_cut(WebDataset(), odd, random.Random(0), every=2048) == parse(
        WebDataset(), data
    )


def test_a_size_in_a_pax_header_overrules_the_member():
    data = tar_of(numbered(10), tarfile.PAX_FORMAT, pax_headers={"size": "1"})
    odd = restamped(data, 5 * 2048 + 1024, {124: b"0" * 11})
    events = check_any_cut(WebDataset(), odd, random.Random(0), every=2048)
    assert records(events) == records(parse(WebDataset(), tar_of(numbered(10))))


def test_a_cut_anywhere_is_a_fault_and_never_a_partial_sample():
    data = tar_of(numbered(6))
    whole = parse(WebDataset(), data)
    for size in [*range(0, 12 * 1024 + 512, 64), 12 * 1024 + 511]:
        *events, fault = parse(WebDataset(), data[:size])
        assert "cut short" in fault.cause
        assert events == whole[: len(events)]
        assert len(events) == max(0, (size // 1024 - 1) // 2)


def test_any_changed_header_byte_is_found():
    data = tar_of(numbered(10))
    for at in set(range(512)) - {154, 155}:  # Those two only end the checksum.
        damaged = bytearray(data)
        damaged[8192 + at] ^= 0x11 if at % 2 else 0x40
        *events, fault = parse(WebDataset(), bytes(damaged))
        assert (fault.offset, fault.last, len(events)) == (8192, True, 3), at


def test_errors_name_the_file_and_the_offset(write):
    data = bytearray(tar_of(numbered(10)))
    data[8192] ^= 1
    got = []
    with pytest.raises(FormatError, match=r"shard\.tar, offset 8192: .*checksum"):
        got.extend(ap.read_webdataset(write(bytes(data), "shard.tar")))
    assert [sample["__key__"] for sample in got] == ["0", "1", "2"]


def test_a_wiped_header_is_no_end_marker():
    data = tar_of(numbered(10))
    for damaged in data[:4096] + bytes(1024) + data[5120:], data + data:
        assert "follows a block of zeros" in parse(WebDataset(), damaged)[-1].cause


def test_a_bad_sample_is_skipped_whole():
    large = [("big.a", b"x" * 900), ("big.b", b"x" * 900), ("big.c", b"")]
    huge = [("huge.a", b""), ("huge.b", b"x" * 5000), ("vast.a", b"x" * 5000), ("vast.b", b"")]
    twice = [("twice.a", b""), ("twice.A", b""), ("twice.c", b"")]
    data = tar_of([*numbered(1), *large, *huge, *twice, ("end.a", b"")])
    events = check_any_cut(WebDataset(), data, random.Random(0), every=512, limit=1000)
    assert [sample["__key__"] for sample in records(events)] == ["0", "end"]
    assert ["max_record_size" in fault.cause for fault in faults(events)] == [True] * 3 + [False]


def test_a_member_that_claims_terabytes(write):
    data = restamped(tar_of(numbered(1)), 0, {124: b"\x80" + (1 << 42).to_bytes(11)})
    with pytest.raises(FormatError, match=r"offset 0: .*268,435,456 bytes.*max_record_size"):
        list(ap.read_webdataset(write(data)))


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("format", ["ustar", "pax"])
def test_what_the_tar_program_writes(tmp_path, write, format):
    names = [f"{i:03}.txt" for i in range(50)]
    for name in names:
        write(name, name)
    subprocess.run(["tar", "cf", "a.tar", f"--format={format}", *names], cwd=tmp_path, check=True)
    assert [s["txt"].decode() for s in ap.read_webdataset(tmp_path / "a.tar")] == names


@pytest.mark.parametrize(
    ("name", "count"), [("sample.tgz", 90), ("mpdata.tar", 100), ("compressed.tar", 3)]
)
def test_conformance(conformance, name, count):
    path = conformance / "webdataset" / name
    samples = list(ap.read_webdataset(path))
    with tarfile.open(path) as archive:
        expected = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
    assert len(samples) == count
    assert expected == {
        f"{sample['__key__']}.{suffix}": content
        for sample in samples
        for suffix, content in sample.items()
        if not suffix.startswith("__")
    }
