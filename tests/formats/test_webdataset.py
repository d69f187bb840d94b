import io
import pickle
import random
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import split_samples, tar
from asyncpipe.formats.webdataset import WebDataset
from tests.formats.support import check_any_cut, comparable, faults, parse, records, tar_of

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
        special("dir.d/latest", tarfile.SYMTYPE),
        special("dir.d/pipe.txt", tarfile.FIFOTYPE),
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


@pytest.mark.parametrize("format", FORMATS)
def test_a_link_is_a_fault_of_its_sample(format):
    members = [*numbered(8), ("x.a", b""), special("x.b", tarfile.LNKTYPE), ("x.c", b"")]
    members += [special("y.a", tarfile.SYMTYPE), ("z.a", b"")]
    events = check_any_cut(WebDataset(), tar_of(members, format), random.Random(0), every=2048)
    assert [each["__key__"] for each in records(events)] == [*"01234567z"]
    hard, symbolic = (fault.cause for fault in faults(events))
    assert "'x.b'" in hard and "--hard-dereference" in hard and "with --dereference" in symbolic


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("count", [2, 300])
def test_members_that_lie_apart_are_an_error_that_cannot_be_skipped(write, on_error, count):
    by_suffix = sorted(numbered(count), key=lambda member: member[0][-1])
    with pytest.raises(FormatError, match=r"s\.tar, offset \d+: .* '0' are not next .*--sort=name"):
        list(ap.read_webdataset(write(tar_of(by_suffix), "s.tar"), on_error=on_error))


def test_a_split_is_found_among_the_first_and_the_latest_keys_wherever_blocks_end(monkeypatch):
    monkeypatch.setattr(split_samples, "_PAGE", 4)
    for key, is_found in (1, True), (10, False), (26, True):
        data = tar_of([*numbered(30), (f"{key}.c", b"")])
        whole = parse(WebDataset(), data)
        assert [fault.fatal for fault in faults(whole)] == [True] * is_found
        assert all(parse(WebDataset(), data, [cut]) == whole for cut in range(1, len(data), 5000))


def test_repeated_keys_and_unlike_samples_are_no_split():
    members = [*numbered(20), ("other.c", b""), *numbered(20), ("3.b", b""), ("3.c", b"")]
    events = check_any_cut(WebDataset(), tar_of(members), random.Random(0), every=20_000)
    assert (len(records(events)), faults(events)) == (42, [])


def npy(array, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, **options)
    return file.getvalue()


def test_members_are_decoded_by_the_end_of_their_suffix():
    members, expected = [], []
    for i in range(12):
        array = np.arange(2.0 * i).reshape(2, i).T if i % 2 else np.array(i, ">i2")
        fields = {
            "cls": (b"%d\n" % i, i),
            "TXT": ("\ufeffZoë\n".encode(), "Zoë\n"),
            "meta.json": (b'{"a": [Infinity, %d]}' % i, {"a": [float("inf"), i]}),
            "npy": (npy(array, version=(1 + (i == 4), 0)), comparable(array)),
            "pkl": (pickle.dumps(i), pickle.dumps(i)),
        }
        members += [(f"{i}.{suffix}", content) for suffix, (content, _) in fields.items()]
        expected.append(sample(str(i), **{k.lower(): value for k, (_, value) in fields.items()}))
    events = check_any_cut(WebDataset(True), tar_of(members), random.Random(0), every=4099)
    assert records(events) == expected


@pytest.mark.parametrize(
    ("suffix", "good", "bad"),
    [
        ("cls", b"1", b"cat"),
        ("txt", b"a", b"\xff"),
        ("json", b"1", b"{"),
        ("npy", npy(np.ones(2)), npy(np.ones(2))[:-1]),
        ("npy", npy(np.ones(2)), npy(np.ones(2)).replace(b"(2,)", b"(2,(")),
        ("npy", npy(np.ones(2)), npy(np.array([{}]))),
        ("npy", npy(np.ones(2)), npy(np.array([{}]), version=(2, 0))),
        ("npy", npy(np.ones(2)), pickle.dumps(np.ones(2))),
    ],
    ids=lambda value: repr(value[-6:]),
)
def test_a_member_that_cannot_be_decoded_costs_its_sample(write, suffix, good, bad):
    path = write(tar_of([(f"{i}.{suffix}", bad if i == 7 else good) for i in range(20)]))
    with pytest.raises(FormatError, match=f"'{suffix}' of '7' .*decode=False"):
        list(ap.read_webdataset(path, decode=True))
    kept = [int(s["__key__"]) for s in ap.read_webdataset(path, decode=True, on_error="skip")]
    assert kept == [i for i in range(20) if i != 7]
