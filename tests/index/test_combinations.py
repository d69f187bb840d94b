"""Indexed readers and changes of ranks, together with workers, lanes, caches and other sources."""

import asyncio
import json
import random
import zipfile
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.stages import shuffle
from tests.index.corpus import numbers, serve, write
from tests.index.test_hand_over import all_tokens, alone, in_rows, same, through_changes, tokens

COUNTS = [30, 1, 45, 17]
ALL = list(range(sum(COUNTS)))


def number(row):
    return int(row["n"])


def failing(n):
    yield from tokens(n)
    if n % 5 == 0:
        raise ValueError(n)


def shuffled_tokens(n):
    return ap.from_iterable(tokens(n)).shuffle(3)


def example(n):
    return {"tokens": tokens(n), "labels": [-token for token in tokens(n)]}


def with_labels(row):
    kept = row["segment_ids"] > 0
    assert (row["tokens"][kept] == -row["labels"][kept]).all()
    return row["tokens"][kept].tolist()


def with_ends(records):
    return all_tokens(records) + [9999] * len(records)


def in_workers(workers, pipe):
    return pipe.prefetch(executor="process", concurrency=workers)


ENDS = {"tokens": 9999, "labels": -9999}
TAILS = {
    "lanes that fail": (lambda p: p.interleave(failing, 3, on_error="skip"), alone, all_tokens),
    "flat_map that fails": (lambda p: p.flat_map(failing, on_error="skip"), alone, all_tokens),
    "unordered lanes": (lambda p: p.interleave(tokens, 3, ordered=False), alone, all_tokens),
    "random lanes": (lambda p: p.flat_map(shuffled_tokens).shuffle(5), alone, all_tokens),
    "dict pack": (lambda p: p.map(example).pack(4, eos=ENDS), with_labels, with_ends),
    "dict pack whole": (
        lambda p: p.map(example).pack(9, eos=ENDS, split=False, lookahead=4),
        with_labels,
        with_ends,
    ),
    "batched map": (lambda p: p.map(same, batch_size=4).progress(disable=True), alone, same),
}
IN_PROCESSES = {
    "seeded map": (lambda p: p.map(abs, seed=0, executor="process").batch(3), list, same),
    "worker": (lambda p: in_workers(1, p.map(tokens).pack(5)), in_rows, all_tokens),
    "workers": (lambda p: in_workers(2, p.batch(3)), list, same),
    "workers then pack": (lambda p: in_workers(2, p.map(tokens)).pack(5), in_rows, all_tokens),
    "workers and rounds": (lambda p: in_workers(3, p.repeat(2)), alone, lambda ns: 2 * ns),
    "worker in rounds": (
        lambda p: in_workers(1, p.shuffle(4)).repeat(2).map(tokens).pack(5),
        in_rows,
        lambda ns: 2 * all_tokens(ns),
    ),
    "process map": (lambda p: p.map(tokens, executor="process").pack(5), in_rows, all_tokens),
    "process lanes": (lambda p: p.interleave(tokens, 2, executor="process"), alone, all_tokens),
}


def check_changes(head, tail, records, seed=0, layouts=(3, 2, 4)):
    stages, values, expected = tail
    steps = partial(random.Random(seed).choice, [0, 1, 2, 3, 5, 8])
    outputs = through_changes(lambda *ranks: stages(head(*ranks)), layouts, steps)
    assert Counter(v for output in outputs for v in values(output)) == Counter(expected(records))


@pytest.fixture
def files(tmp_path):
    return write(tmp_path / "data", "jsonl", COUNTS)


@pytest.fixture
def damaged(files):
    """Records 3, 4 and 40 cannot be read."""
    for path in files:
        content = path.read_bytes()
        for n in 3, 4, 40:
            content = content.replace(b'{"n": %d,' % n, b"{oops")
        path.write_bytes(content)
    return ap.read_jsonl(files, index=True, on_error="skip")


SOUND = [n for n in ALL if n not in (3, 4, 40)]


def shares(records):
    return lambda *ranks: records.shuffle(seed=0, window_bytes=3000).shard(*ranks).map(number)


@pytest.mark.parametrize(
    "tail", [*TAILS, *(pytest.param(name, marks=pytest.mark.slow) for name in IN_PROCESSES)]
)
def test_more_stages_hand_over(files, tail):
    check_changes(shares(ap.read_jsonl(files, index=True)), (TAILS | IN_PROCESSES)[tail], ALL)


@pytest.mark.parametrize("tail", ["dict pack", "random lanes"])
def test_damaged_records_are_left_out_through_changes(damaged, tail):
    check_changes(shares(damaged), TAILS[tail], SOUND)


def test_workers_cannot_take_turns_over_damaged_records(damaged):
    with pytest.raises(ap.ArgumentError, match="skips damaged records"):
        in_workers(2, damaged.shuffle(seed=0).batch(4))


@pytest.mark.slow
def test_one_worker_leaves_damaged_records_out(damaged):
    check_changes(shares(damaged), IN_PROCESSES["worker"], SOUND)


def test_fetch_hands_over(tmp_path):
    paths = [tmp_path / str(n) for n in range(40)]
    for n, path in enumerate(paths):
        path.write_text(str(n))

    def head(*ranks):
        return ap.list_files(paths).shuffle(seed=0).shard(*ranks).fetch().map(int)

    check_changes(head, TAILS["dict pack"], range(40))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npy", "zip", "utf-16", "cp1252"])
def test_other_kinds_of_files_change_ranks(tmp_path, kind):
    pa = pytest.importorskip("pyarrow")
    import pyarrow.feather
    import pyarrow.parquet

    paths = [tmp_path / f"{n}.{kind}" for n in range(3)]
    for path, part in zip(paths, np.split(np.arange(300), [90, 100]), strict=True):
        table, text = pa.table({"n": part}), "".join(f'{{"n": {n}, "é": 0}}\n' for n in part)
        if kind == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=16)
        elif kind == "arrow":
            pyarrow.feather.write_feather(table, path, chunksize=16)
        elif kind == "npy":
            np.save(path, part)
        elif kind == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("a.jsonl", text[: text.index("\n", 60) + 1])
                archive.writestr("b.jsonl", text[text.index("\n", 60) + 1 :], zipfile.ZIP_DEFLATED)
        else:
            path.write_text(text, kind)
    read = {
        "parquet": lambda: ap.read_parquet(paths, index=True),
        "arrow": lambda: ap.read_arrow(paths, index=True),
        "npy": lambda: ap.read_arrays(paths, index=True),
        "zip": lambda: ap.read_jsonl(f"{tmp_path}/*.zip/*.jsonl", index=True),
    }.get(kind, lambda: ap.read_jsonl(paths, index=True, encoding=kind))
    value = int if kind == "npy" else number

    def head(*ranks):
        return read().shuffle(seed=0, window_bytes=2000).shard(*ranks).map(value)

    check_changes(head, TAILS["dict pack"], range(300))


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_over_an_indexed_reader(files, tmp_path, on_disk):
    def make():
        records = ap.read_jsonl(files, index=True).shuffle(seed=0)
        return records.cache(tmp_path / "kept" if on_disk else None).map(number)

    pipe = make()
    whole = list(pipe)
    assert sorted(whole) == ALL
    assert (list(pipe), len(pipe)) == (whole, len(ALL))
    with pipe.iterate() as run:
        list(islice(run, 20))
    assert list(make().iterate(state=run.state_dict())) == whole[20:]
    write(tmp_path / "data", "jsonl", [5, 5, 5, 5])
    assert sorted(make()) == list(range(20))


@pytest.mark.parametrize("stage", ["flat_map", "interleave"])
def test_indexed_readers_as_lanes(files, stage):
    def lane(file):
        return ap.read_jsonl(file, index=True).shuffle()

    def head(*ranks):
        own = ap.list_files(files).shard(*ranks)
        return (own.flat_map(lane) if stage == "flat_map" else own.interleave(lane, 2)).map(number)

    check_changes(head, TAILS["dict pack"], ALL)


async def test_async_for_and_stop_keep_the_place(files):
    pipe = ap.read_jsonl(files, index=True).shuffle(seed=0).map(number).batch(4)
    assert await asyncio.to_thread(len, pipe) == 24
    whole = [n async for batch in pipe.iterate(epoch=0) for n in batch]
    async with pipe.iterate(epoch=0) as run:
        seen = []
        async for batch in run:
            seen += list(batch)
            run.stop()
    assert (
        seen + [n async for batch in pipe.iterate(state=run.state_dict()) for n in batch] == whole
    )


@pytest.mark.parametrize("before", [same, lambda pipe: pipe.shuffle(seed=1)])
def test_a_padded_share_can_be_shuffled(files, before):
    records = before(ap.read_jsonl(files, index=True))
    for rank in range(5):
        share = records.shard(5, rank, remainder="pad")
        found = numbers(share.shuffle(seed=0).iterate(epoch=0))
        assert sorted(found) == sorted(numbers(share.iterate(epoch=0)))


def test_len_follows_the_files_that_the_last_run_found(files, tmp_path):
    pipe = ap.read_jsonl(tmp_path / "data", index=True).shuffle(seed=0).batch(10)
    assert len(pipe) == 10
    write(tmp_path / "data", "jsonl", [30] * 5)
    assert sum(1 for _ in pipe) == len(pipe) == 15


def test_options_that_change_the_rows_have_their_own_index(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "n,text\n" + "".join(f"{n},x\n" for n in range(200)) + '1,"a\n2,b\n3,c\n4,d"\n5,e\n'
    )
    for quoted in True, None, False:
        read = partial(ap.read_csv, path, quoted=quoted, on_error="skip")
        assert list(read(index=True)) == list(read())


def test_an_order_does_not_depend_on_whether_len_was_asked(files):
    def order(asks):
        a, b = (ap.read_jsonl(files, index=True).shuffle(seed=seed) for seed in (0, 1))
        if asks:
            assert len(a) == len(b)
        pairs = ap.zip(ap.concatenate(a, b.repeat()), ap.range(9).repeat())
        return list(pairs.shard(2, 0).take(20).iterate(epoch=0))

    assert order(asks=True) == order(asks=False)


def test_the_rest_of_a_document_costs_one_block(server):
    records = ap.read_jsonl(serve(server, "jsonl", [300] * 8), index=True).shuffle(seed=0)
    total = sum(len(body) for body, _ in server.objects.values())

    def make(ranks, rank):
        return records.shard(ranks, rank).map(lambda row: [1] * 7).pack(5)

    states = []
    for rank in range(4):
        with make(4, rank).iterate(epoch=0) as run:
            next(run)
            states.append(run.state_dict())
    server.requests.clear()
    assert sum(map(sum, map(in_rows, make(1, 0).iterate(state=states)))) == 7 * 2400 - 20
    assert server.sent < 1.3 * total


def images(ranks, rank):
    """Numbered pictures, of which every fifth is damaged."""
    pytest.importorskip("cv2")
    from tests.image.pictures import encode, picture

    sound = encode(picture(8, 8))
    return ap.range(60).shard(ranks, rank).map(lambda n: {"n": n, "jpg": sound if n % 5 else b"?"})


def decoded(rows):
    batches = rows.batch(4, drop_remainder=True)
    return batches.decode_images((4, 4), input_col="jpg", device="cpu", on_error="skip")


def test_batches_that_are_filled_up_hand_over_their_rows():
    steps = iter([1, 2, 0, 1, 1, 1]).__next__
    batches = through_changes(lambda *ranks: decoded(images(*ranks)), [3, 2, 1, 1], steps)
    assert {len(batch["jpg"]) for batch in batches} == {4}
    assert sorted(n for batch in batches for n in batch["n"]) == [n for n in range(60) if n % 5]


def test_images_after_an_unordered_stage_resume():
    pipe = decoded(images(1, 0).map(dict, concurrency=2, ordered=False))
    with pipe.iterate() as run:
        batches = list(islice(run, 3))
    batches += pipe.iterate(state=run.state_dict())
    assert sorted(n for batch in batches for n in batch["n"]) == [n for n in range(60) if n % 5]


def test_a_change_makes_the_orders_of_few_of_the_old_ranks(files, monkeypatch):
    made, real = [], shuffle.shuffled
    monkeypatch.setattr(shuffle, "shuffled", lambda *how: made.append(1) or real(*how))
    records = ap.read_jsonl(files, index=True).shuffle(seed=0)
    states = []
    for rank in range(64):
        with records.shard(64, rank).take(9).iterate(epoch=0) as run:
            list(islice(run, rank == 0))
            states.append(run.state_dict())
    made.clear()
    assert len(list(records.shard(46, 0).take(9).iterate(state=states))) == 2
    assert len(made) < 20


@pytest.mark.slow
def test_a_thousand_ranks_keep_small_states():
    def make(ranks, rank):
        return ap.range(6000).shuffle(seed=0).shard(ranks, rank).map(tokens).pack(5)

    states = []
    for rank in range(1000):
        with make(1000, rank).iterate(epoch=0) as run:
            next(run, None)
            states.append(run.state_dict())
    with make(900, 7).iterate(state=states) as run:
        next(run)
        assert len(json.dumps(run.state_dict())) < 20_000


@pytest.mark.parametrize("last", [lambda p: p.take(1000), lambda p: p.shuffle(seed=1)])
def test_rounds_of_unequal_shares_are_dealt_again(last):
    def head(*ranks):
        return last(ap.range(23).shuffle(seed=0).shard(*ranks).repeat(2))

    check_changes(head, (same, alone, same), 2 * list(range(23)), layouts=(4, 3, 5))


@pytest.mark.parametrize("kind", ["jsonl", "webdataset", "tfrecord"])
def test_a_part_that_was_damaged_after_it_was_written(tmp_path, kind):
    rows = ap.range(100).map(lambda n: {"__key__": f"k{n:03}", "txt": f"v{n:03}"})
    rows.write(tmp_path / "out", format=kind)
    (part,) = (tmp_path / "out").glob("part-*")
    spot = b"k050.txt" if kind == "webdataset" else b"v050"
    part.write_bytes(part.read_bytes().replace(spot, b'"' * len(spot)))
    read = partial(getattr(ap, f"read_{kind}"), part, index=True)
    with pytest.raises(ap.FormatError):
        list(read())
    kept = dict(read(on_error="skip").enumerate())
    assert 50 not in kept
    assert len(kept) > 90
    assert all(f"k{n:03}" in str(row) for n, row in kept.items())


@pytest.mark.parametrize(
    ("sound", "damaged", "lost"), [(b"50}\n", b"50} ", {50, 51}), (b":50}", b"\n50}", {50})]
)
def test_lines_of_a_part_that_were_joined_or_split_shift_nothing(tmp_path, sound, damaged, lost):
    ap.range(100).map(lambda n: {"n": n}).write(tmp_path / "out", format="jsonl")
    (part,) = (tmp_path / "out").glob("part-*")
    part.write_bytes(part.read_bytes().replace(sound, damaged))
    found = ap.read_jsonl(part, index=True, on_error="skip").enumerate()
    assert list(found) == [(n, {"n": n}) for n in range(100) if n not in lost]
