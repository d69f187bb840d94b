"""A batch of windows of records has an array for each field."""

import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.cuda.leaves import map_arrays
from tests.stages.test_columns import exactly
from tests.support import assert_resumes_everywhere, plain, rechunked

ROWS = [{"x": n / 2, "at": {"day": n, "city": f"c{n}"}} for n in range(4)]


def test_windows_of_dicts_are_lists_until_they_are_batched():
    windows = ap.from_iterable(ROWS).window(2, 1, drop_remainder=True)
    assert list(windows) == [ROWS[0:2], ROWS[1:3], ROWS[2:4]]
    [batch] = windows.batch(3)
    assert batch["x"].tolist() == [[0, 0.5], [0.5, 1], [1, 1.5]]
    assert batch["at"]["day"].tolist() == [[0, 1], [1, 2], [2, 3]]
    assert batch["at"]["city"] == [["c0", "c1"], ["c1", "c2"], ["c2", "c3"]]
    assert list(windows.batch(3, collate=list)) == [list(windows)]


def test_a_part_of_a_window_is_a_window():
    [(past, future)] = ap.from_iterable(ROWS).window(4).map(lambda w: (w[:-1], w[-1])).batch(1)
    assert (past["x"].tolist(), future["x"].tolist()) == ([[0, 0.5, 1]], [1.5])


def test_a_short_last_window_is_padded_or_refused():
    windows = ap.from_iterable(ROWS).window(3)
    [(batch, lengths)] = windows.padded_batch(2, pad_value={"x": -1}, lengths=True)
    assert (batch["x"].tolist(), lengths["x"].tolist()) == ([[0, 0.5, 1], [1.5, -1, -1]], [3, 1])
    with pytest.raises(ap.ElementError, match=r"\['x'\].*padded_batch"):
        list(windows.batch(2))


def test_the_arrays_in_a_window_are_found_for_a_device():
    [window] = ap.from_arrays({"x": np.ones((2, 3))}).window(2)
    assert map_arrays(np.shape, [window]) == [[{"x": (3,)}, {"x": (3,)}]]


def test_other_lists_of_dicts_stay_lists():
    assert list(ap.from_iterable([ROWS, ROWS]).batch(2)) == [[ROWS, ROWS]]


@pytest.mark.parametrize("seed", range(10))
def test_columns_give_what_rows_give(seed):
    rng, n = random.Random(seed), np.arange(60)
    table = {"a": n.astype("f4"), "b": (n, np.stack([n, -n], 1)), "text": n.astype(str)}
    size, shift, stride = (rng.randint(1, 4) for _ in range(3))

    def batched(rows):
        windows = rows.window(size, shift, stride, drop_remainder=seed % 2 == 0)
        windows = windows.shuffle(7, seed=0) if seed % 3 else windows
        return windows.padded_batch(8) if seed % 2 else windows.batch(8)

    columns = rechunked(ap.from_arrays(table), seed) if seed < 6 else ap.from_arrays(table)
    expected = list(batched(columns.map(lambda row: row)).iterate(epoch=3))
    assert exactly(list(batched(columns).iterate(epoch=3))) == exactly(expected)
    assert assert_resumes_everywhere(lambda: batched(columns), every=3) == plain(expected)
