"""An indexed reader gives the records of the plain one, and reads little to do so."""

import gzip
import json
import random
from collections import Counter
from itertools import islice

import pytest

import asyncpipe as ap
from tests.formats.support import comparable
from tests.index.corpus import FORMATS, numbers, serve, write
from tests.storage.server import Act


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_it_gives_the_plain_readers_records_in_any_order(tmp_path, kind, compressed):
    files = write(tmp_path / "data", kind, [150, 0, 1, 230], compressed=compressed)
    _, read, number = FORMATS[kind]
    plain, indexed = comparable(list(read(files))), read(files, index=True)
    assert len(indexed) == len(plain) == 381
    assert comparable(list(indexed)) == plain
    assert comparable(list(indexed.skip(140).take(30))) == plain[140:170]
    shuffled = list(indexed.enumerate().shuffle(seed=0, window_bytes=20_000))
    assert (
        [n for n, _ in shuffled] == [number(record) for _, record in shuffled] != list(range(381))
    )
    assert comparable([record for _, record in sorted(shuffled)]) == plain


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.slow
def test_ranks_get_equal_shares_and_fetch_each_byte_about_once(server, ranks, compressed):
    urls = serve(server, "jsonl", [400] * 40, compressed=compressed)
    shuffled = ap.read_jsonl(urls, index=True).shuffle(seed=1, window_bytes=200_000)
    assert len(shuffled) == 16_000
    scanned, total = server.sent, sum(len(body) for body, _ in server.objects.values())
    assert scanned == total
    shares = [numbers(shuffled.shard(ranks, r).iterate(epoch=0)) for r in range(ranks)]
    assert sorted(n for share in shares for n in share) == list(range(16_000))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    # A compressed file at the border of two shares is fetched by both.
    assert server.sent - scanned <= total * (1.05 + compressed * (ranks - 1) / 40)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_batch_draws_on_many_files(tmp_path, compressed):
    files = write(tmp_path, "jsonl", [200] * 64, compressed=compressed)
    shuffled = ap.read_jsonl(files, index=True).shuffle(seed=0, window_bytes=150_000)
    sources = [len(set(batch["n"] // 200)) for batch in shuffled.batch(256)]
    assert min(sources) >= (12 if compressed else 35)


def test_resuming_reads_two_windows_at_most_and_runs_no_function_again(server):
    urls, window, seen = serve(server, "tar", [100] * 20), 300_000, []
    shuffled = ap.read_webdataset(urls, index=True).shuffle(seed=0, window_bytes=window)
    keys = shuffled.map(lambda sample: seen.append(sample["__key__"]) or sample["__key__"])
    with keys.iterate() as run:
        given = list(islice(run, 1500))
        state = json.loads(json.dumps(run.state_dict()))
        rest = list(run)
    seen.clear()
    assert list(keys.iterate(state=state)) == rest == seen
    assert not set(given) & set(rest)
    with shuffled.iterate() as run:
        list(islice(run, 1000))
        state = run.state_dict()
    server.requests.clear()
    with shuffled.iterate(state=state) as run:
        next(run)
    assert server.sent <= 2 * window


def test_virtual_ranks_give_one_order_on_any_number_that_divides_them(tmp_path):
    files = write(tmp_path, "jsonl", [333] * 7)
    shuffled = ap.read_jsonl(files, index=True).shuffle(
        seed=0, window_bytes=50_000, virtual_ranks=12
    )
    order = numbers(shuffled.iterate(epoch=3))
    for ranks in 2, 3, 12:
        for rank in 0, ranks - 1:
            assert numbers(shuffled.shard(ranks, rank).iterate(epoch=3)) == order[rank::ranks]
    states = []
    for rank in range(4):
        with shuffled.shard(4, rank).iterate(epoch=3) as run:
            list(islice(run, 100))
            states.append(run.state_dict())
    assert numbers(shuffled.shard(6, 1).iterate(state=states)) == order[401::6]


def test_the_order_depends_on_the_content_alone(tmp_path, server):
    def order(files, **options):
        shuffled = ap.read_jsonl(files, index=True).shuffle(seed=0, window_bytes=30_000)
        return numbers(shuffled.iterate(epoch=0, **options))

    local = order(write(tmp_path, "jsonl", [300] * 5))
    assert order(serve(server, "jsonl", [300] * 5), memory_limit=1000) == local


def test_a_fixed_split_is_the_same_on_any_number_of_ranks(tmp_path):
    records = ap.read_jsonl(write(tmp_path, "jsonl", [300] * 5), index=True)
    fixed = records.shuffle(seed=0, reshuffle=False, window_bytes=30_000)
    held_out = numbers(fixed.take(200))
    for training in fixed.skip(200), fixed.skip(200).shuffle(seed=1):
        shares = [numbers(training.shard(3, rank).iterate(epoch=0)) for rank in range(3)]
        assert sorted([*held_out, *shares[0], *shares[1], *shares[2]]) == list(range(1500))


def test_a_record_that_comes_again_is_not_the_edited_one(tmp_path):
    records = ap.read_webdataset(write(tmp_path, "tar", [20]), index=True)
    for pipe in records.repeat(3).shuffle(seed=0), records.sample([1] * 20, 60, seed=0):
        assert len(list(pipe.map(lambda sample: sample.pop("txt")))) == 60


def test_joined_files_and_arrays_shuffle_together(tmp_path):
    records = ap.read_jsonl(write(tmp_path, "jsonl", [300] * 3), index=True)
    others = ap.from_iterable([{"n": n} for n in range(900, 1000)])
    both = ap.concatenate(records, others)
    assert len(both.repeat(2)) == 2000
    twice = numbers(both.repeat(2).shuffle(seed=0, window_bytes=30_000))
    assert Counter(twice) == dict.fromkeys(range(1000), 2)
    pairs = list(ap.zip(records, ap.range(900)).shuffle(seed=0, window_bytes=30_000))
    assert sorted(n for row, n in pairs if row["n"] == n) == list(range(900))
    with pytest.raises(ap.ArgumentError, match=r"zip\(a, b\).shuffle"):
        ap.zip(records.shuffle(seed=0), ap.range(900).shuffle(seed=0))


@pytest.mark.parametrize("compressed", [False, True])
def test_damaged_records_shift_no_position(tmp_path, compressed):
    (path,) = write(tmp_path, "lines", [0])
    bad = set(random.Random(0).sample(range(600), 40)) | {0, 599}
    content = "".join("{oops\n" if n in bad else f'{{"n": {n}}}\n' for n in range(600)).encode()
    path.write_bytes(gzip.compress(content) if compressed else content)
    reported = []
    records = ap.read_jsonl(path, index=True, on_error=lambda error, _: reported.append(error))
    good = [(n, {"n": n}) for n in range(600) if n not in bad]
    assert list(records.enumerate()) == list(ap.zip(ap.range(600), records)) == good
    reported.clear()
    shuffled = records.enumerate().shuffle(seed=0, window_bytes=10_000)
    assert sorted(x for r in range(3) for x in shuffled.shard(3, r).iterate(epoch=0)) == good
    assert sorted(int(str(e).split("line ")[1].split(":")[0]) - 1 for e in reported) == sorted(bad)
    with pytest.raises(ap.FormatError, match=r"line 1: '\{oops' is not JSON"):
        len(ap.read_jsonl(path, index=True))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["tar", "tfrecord", "jsonl"])
def test_a_file_that_was_cut_short_gives_what_the_plain_reader_gives(tmp_path, kind, compressed):
    files = write(tmp_path, kind, [200, 200], compressed=compressed)
    files[0].write_bytes(files[0].read_bytes()[: files[0].stat().st_size * 2 // 3 + 3])
    _, read, number = FORMATS[kind]
    plain = list(map(number, read(files, on_error="skip")))
    assert 200 < len(plain) < 400
    assert sorted(map(number, read(files, on_error="skip", index=True).shuffle(seed=0))) == plain


def test_a_block_that_cannot_be_fetched_is_an_error_in_its_place(server):
    urls = serve(server, "jsonl", [100, 100])
    records = ap.read_jsonl(urls, index=True).repeat(2)
    with records.iterate(memory_limit=1) as run:
        assert numbers(islice(run, 1)) == [0]
        del server.objects["/1.jsonl"]
        with pytest.raises(ap.StorageError, match=r"1\.jsonl"):
            list(run)


def test_stop_does_not_wait_for_a_stalled_server(server):
    records = ap.read_jsonl(serve(server, "jsonl", [100]), index=True)
    len(records)
    with records.iterate() as run:
        server.plan = [Act(), Act(), Act(cut=0, how="stall", before=run.stop)]
        assert list(run) == []
        state = run.state_dict()
    assert numbers(records.iterate(state=state)) == list(range(100))


def test_without_an_index_the_errors_say_how_to_get_one(tmp_path):
    for files in write(tmp_path, "jsonl", [3]), write(tmp_path, "jsonl", [3, 3]):
        with pytest.raises(ap.ArgumentError, match="index=True"):
            ap.read_jsonl(files).shuffle()
        with pytest.raises(TypeError, match="index=True"):
            len(ap.read_jsonl(files).batch(2))
