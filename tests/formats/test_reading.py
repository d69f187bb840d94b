"""What holds for every stream format, through whole pipelines."""

import gzip
import json
import pickle
import random
import subprocess
import sys
from operator import itemgetter

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ArgumentError, FormatError, StateError, StorageError
from tests.formats.support import tar_of, tfrecord_of
from tests.formats.test_compression import CODECS
from tests.storage.server import Act, Server

# For each: the reader, a file of these words, and the word in a record.
FORMATS = {
    "lines": (ap.read_lines, lambda words: "".join(f"{w}\n" for w in words).encode(), str),
    "jsonl": (ap.read_jsonl, lambda words: "".join(f'"{w}"\n' for w in words).encode(), str),
    "csv": (
        ap.read_csv,
        lambda words: ("n;word\n" + "".join(f"1;{w}\n" for w in words)).encode(),
        itemgetter("word"),
    ),
    "tfrecord": (ap.read_tfrecord, lambda ws: tfrecord_of([w.encode() for w in ws]), bytes.decode),
    "webdataset": (
        ap.read_webdataset,
        lambda words: tar_of([(f"{i}.txt", w.encode()) for i, w in enumerate(words)]),
        lambda sample: sample["txt"].decode(),
    ),
}
each_format = pytest.mark.parametrize(("read", "encode", "word"), FORMATS.values(), ids=FORMATS)


def words(count, size=4, seed=0):
    rng = random.Random(seed)
    return [rng.randbytes(size).hex() for _ in range(count)]


def steps(pipe, state=None, epoch=None):
    with pipe.iterate(state=state, epoch=epoch) as run:
        return [(element, json.loads(json.dumps(run.state_dict()))) for element in run]


def state_after(pipe, count):
    with pipe.iterate() as run:
        for _ in range(count):
            next(run)
        return run.state_dict()


@each_format
def test_resume_at_every_record_of_plain_and_compressed_files(write, read, encode, word):
    packers = [bytes, *CODECS.values(), bytes]
    parts = [words(count, seed=i) for i, count in enumerate([3, 2, 0, 2, 2, 2])]
    files = [write(packers[i](encode(part)), f"f{i}") for i, part in enumerate(parts)]
    pipe = read(files)
    unbroken = steps(pipe)
    assert [word(record) for record, _ in unbroken] == [w for part in parts for w in part]
    for index, (_, state) in enumerate(unbroken):
        assert steps(pipe, state) == unbroken[index + 1 :]


@each_format
def test_each_reader_fits_interleave(write, tmp_path, read, encode, word):
    write(encode(["a", "b", "c"]), "[0].part")
    write(encode(["x", "y"]), "[1].part")
    pipe = ap.list_files(tmp_path / "*.part").interleave(read, cycle_length=2)
    assert "".join(map(word, pipe)) == "axbyc"
    assert "".join(map(word, pipe.iterate(state=state_after(pipe, 3)))) == "yc"
    assert "".join(map(word, pickle.loads(pickle.dumps(read(tmp_path / "*.part"))))) == "abcxy"


@each_format
def test_resume_seeks(read, encode, word):
    expected = words(2000, 1000)
    data = encode(expected)
    with Server() as server:
        pipe = read(server.put("/a", data))
        state = state_after(pipe, 1990)
        server.requests.clear()
        assert list(map(word, pipe.iterate(state=state))) == expected[1990:]
        assert server.requests[-1].start > 0.99 * len(data)
        assert len(server.requests) == (2 if read is ap.read_csv else 1)  # Its header comes first.


@each_format
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_bad_network_changes_no_record_and_no_state(read, encode, word, pack):
    data = pack(encode(words(100, 30)))
    with Server() as server:
        pipe = read(server.put("/a", data) + "?X-Amz-Signature=secret")
        unbroken = steps(pipe, epoch=0)
        server.always = Act(cut=len(data) // 3 + 1)
        assert steps(pipe, epoch=0) == unbroken
        assert len(unbroken) == 100
        assert "secret" not in repr(unbroken) + repr(pipe)


def test_an_error_shows_no_secret():
    with Server() as server, pytest.raises(FormatError, match=r"/a\.jsonl, line 1") as caught:
        list(ap.read_jsonl(server.put("/a.jsonl", b"{") + "?sig=secret"))
    assert "secret" not in repr((caught.value, caught.value.__notes__))


def test_a_state_is_refused_for_other_content_or_arguments(write):
    files = [write("a,b\n1,2\n3,4\n", name) for name in "xy"]
    for listed in files, files[0]:
        state = state_after(ap.read_csv(listed), 1)
        for other in (
            ap.read_csv(listed, columns=["a"]),
            ap.read_lines(listed),
            ap.read_csv(files[1]),
        ):
            with pytest.raises(StateError):
                list(other.iterate(state=state))
    assert len(list(ap.read_csv(files[0], max_record_size=99).iterate(state=state))) == 1
    write("a,b\n10,20\n30,40\n", "x")
    with pytest.raises(StateError, match="has changed"):
        list(ap.read_csv(files[0], on_error="skip").iterate(state=state))


def test_skipped_faults_are_logged_and_lost_framing_ends_only_that_file(write, caplog):
    good = tfrecord_of([b"a", b"b", b"c"])
    files = [write(good[:17] + b"\xff" + good[18:], "bad"), write(good, "good")]
    assert list(ap.read_tfrecord(files, on_error="skip")) == [b"a", b"a", b"b", b"c"]
    assert "bad, offset 17" in caplog.text
    assert "(1 so far)" in caplog.text
    assert "rest of the file" in caplog.text


def test_a_file_that_cannot_be_read_goes_to_on_error():
    with Server() as server:
        files = [server.url + "/missing", server.put("/a", b"a\n")]
        with pytest.raises(StorageError, match="404"):
            list(ap.read_lines(files))
        seen = []
        assert list(ap.read_lines(files, on_error=lambda _, file: seen.append(file))) == ["a"]
        assert seen == files[:1]


def test_a_file_of_nothing_but_faults_still_raises(write):
    with pytest.raises(FormatError, match="line 1001"):
        list(ap.read_jsonl(write("x\n" * 2000), on_error="skip"))
    assert len(list(ap.read_jsonl(write("x\n1\n" * 1100), on_error="skip"))) == 1100


def test_a_fault_that_nobody_reaches_is_not_raised(write):
    assert list(ap.read_jsonl(write("1\n2\n{\n")).take(2)) == [1, 2]


def test_a_replay_that_skips_other_records_is_caught(write):
    path, failing = write("n,x\n" + "".join(f"{n},x\n" for n in range(40))), {"3"}

    def number(text):
        return int("x" if text in failing else text)

    pipe = ap.read_csv(path, types={"n": number}, on_error="skip").shuffle(20, seed=0)
    unbroken = steps(pipe)
    assert steps(pipe, unbroken[2][1]) == unbroken[3:]
    failing = {"4"}
    with pytest.raises(StateError, match="did not recur"):
        steps(pipe, unbroken[2][1])


def test_skipping_is_refused_before_shard(write):
    files = [write("1\n", name) for name in "ab"]
    for listed in files, files[0]:
        with pytest.raises(ArgumentError, match="read_jsonl skips errors"):
            ap.read_jsonl(listed, on_error="skip").shard(2, 0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_stop_gives_whole_records_and_a_state_for_the_rest(write, pack):
    expected = words(3000, 5000)
    data = "\n".join(expected).encode()
    pipe = ap.read_lines(write(data if pack is bytes else pack(data, 0)))
    with pipe.iterate(memory_limit=1 << 20) as run:
        got = [next(run)]
        run.stop()
        got += run
        state = run.state_dict()
    assert len(got) < len(expected)
    assert got + list(pipe.iterate(state=state)) == expected


def test_importing_loads_no_parser_library():
    code = "import sys, asyncpipe; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"msgspec", "pyarrow", "google.protobuf", "google_crc32c", "isal"}
    assert not heavy & set(loaded.stdout.split())
