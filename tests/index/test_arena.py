import random
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import asyncpipe as ap
from asyncpipe.elements.columnar import Values
from asyncpipe.index.arena import Arena


def test_rooms_never_overlap_and_join_again():
    rng, arena, held = random.Random(0), Arena(Values(np.zeros(1, int)), 100), {}
    for number in range(2000):
        if room := arena.reserve(count := rng.randint(1, 20)):
            arena.write(room, [Values(np.full(size, number)) for size in (1, count - 1)])
            held[number] = room
        else:
            room = held.pop(leaving := rng.choice(list(held)))
            assert set(arena.items[room].rows()) == {leaving}
            arena.release(room)
    assert not arena.is_empty
    for room in held.values():
        arena.release(room)
    assert arena.is_empty and arena.reserve(100) == slice(0, 100)


def test_a_released_room_keeps_no_object_alive():
    block = Values.of_objects([{1}])
    arena, alive = Arena(block, 2), weakref.ref(block.array[0])
    arena.write(room := arena.reserve(1), [block])
    del block
    assert alive()
    arena.release(room)
    assert alive() is None


@pytest.mark.parametrize("odd_file", [None, 0, 5])
def test_many_windows_give_each_row_whole(tmp_path, odd_file):
    """Room is used again from window to window. A file with nulls has blocks of another form."""
    rows = []
    for number in range(12):
        part = [
            {"a": n, "b": -n, "c": None if number == odd_file else 2 * n, "text": str(n), "x": [n]}
            for n in range(len(rows), len(rows) + 300 + 7 * number)
        ]
        table = pa.Table.from_pylist(part, pa.Table.from_pylist([part[0] | {"c": 0}]).schema)
        pq.write_table(table, tmp_path / f"{number:02}.parquet", row_group_size=100)
        rows += part
    pipe = ap.read_parquet(tmp_path / "*.parquet", index=True)
    pipe = pipe.shuffle(seed=0, window_bytes=100_000)
    with pipe.iterate(epoch=0) as run:
        got = [next(run) for _ in range(1000)]
        state = run.state_dict()
        got += run
    assert got != rows and sorted(got, key=lambda row: row["a"]) == rows
    assert list(pipe.iterate(state=state)) == got[1000:]
