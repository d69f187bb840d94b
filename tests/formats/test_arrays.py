import gzip
import io
import random

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError, PipelineError
from tests.formats.support import comparable
from tests.formats.tables import check_resumes, npy_of, read_skipping
from tests.storage.server import Server

GRID = np.arange(24, dtype=np.float32).reshape(4, 3, 2)


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        np.asfortranarray(GRID),
        GRID.astype(">i2"),
        np.arange(5),
        np.zeros((0, 3)),
        np.zeros((3, 0)),
        np.array(["a", "bcd"]),
        np.array(["2024-01-31"], "M8[D]"),
        np.array([(1, 2.5), (3, 4.5)], [("n", "i4"), ("x", "f8")]),
    ],
    ids=range(9),
)
def test_rows_are_what_numpy_gives(write, array):
    for version in (1, 0), (2, 0), (3, 0):
        rows = list(ap.read_arrays(write(npy_of(array, version))))
        assert comparable(rows) == comparable(list(array))


def test_a_field_name_that_is_not_ascii(write):
    array = np.array([(1,)], [("数", "i4")])
    assert [row["数"] for row in ap.read_arrays(write(npy_of(array, (3, 0))))] == [1]


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_in_batches(write, order):
    array = np.random.default_rng(0).integers(0, 255, (300_000, 5), np.uint32).copy(order)
    batches = list(ap.read_arrays(write(npy_of(array))).batch(70_000))
    assert np.array_equal(np.concatenate(batches), array)
    assert all(batch.dtype == np.uint32 and batch.flags.writeable for batch in batches)


def test_tokens_are_cut_into_rows_and_the_rest_is_mentioned_once(write, caplog):
    tokens = np.arange(11, dtype=np.uint16)
    header = np.array([20240520, 1, 11] + [0] * 253, "<i4").tobytes()
    contents = tokens.tobytes(), npy_of(tokens), header + tokens.tobytes(), b""
    files = [write(content, str(n)) for n, content in enumerate(contents)]
    rows = list(ap.read_arrays(files, dtype=np.uint16, length=4))
    assert comparable(rows) == comparable([tokens[:4], tokens[4:8]] * 3)
    assert caplog.text.count("leaves out the last 3 values") == 1
    assert list(ap.read_arrays(files[0], dtype="u2")) == tokens.tolist()
    assert len(list(ap.read_arrays(files[1], length=11))) == 1


@pytest.mark.parametrize("index", [False, True])
def test_a_file_that_fills_no_row_is_not_dropped(write, index):
    files = [write(bytes(size), f"{size}.bin") for size in (4, 0, 3, 8)]
    options = {"dtype": "u1", "length": 4, "index": index}
    with pytest.raises(ap.FormatError, match=r"3\.bin.* 3 values fill no row of length=4"):
        list(ap.read_arrays(files, **options))
    assert len(list(ap.read_arrays(files, on_error="skip", **options))) == 3


def test_tokens_that_start_like_a_compressed_file(write):
    assert len(list(ap.read_arrays(write(b"\x1f\x8b\x08\0", "a.bin"), dtype="u2"))) == 2


def test_resume_at_every_row(write):
    arrays = GRID, GRID[:0], np.asfortranarray(-GRID)
    files = [write(npy_of(array), str(n)) for n, array in enumerate(arrays)]
    assert check_resumes(ap.read_arrays(files)) == comparable([*GRID, *-GRID])


def test_a_resumed_download_starts_at_its_row():
    with Server() as server:
        url = server.put("/a.bin", np.arange(200_000, dtype="u4").tobytes())
        pipe = ap.read_arrays(url, dtype="u4", length=1000)
        with pipe.iterate() as run:
            state = [run.state_dict() for _ in zip(range(198), run, strict=False)][-1]
        server.requests.clear()
        assert [row[0] for row in pipe.iterate(state=state)] == [198_000, 199_000]
        assert server.sent < 15_000


def npz():
    np.savez(sink := io.BytesIO(), x=GRID)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("content", "name", "options", "cause"),
    [
        (npy_of(np.array([{}], object)), "a.npy", {}, "a pickle"),
        (npy_of(np.array(1)), "a.npy", {}, "has no rows"),
        (npy_of(GRID)[:-1], "a.npy", {}, "cut short"),
        (npy_of(GRID) * 2, "a.npy", {}, "more was saved after"),
        (npy_of(GRID), "a.npy", {"dtype": "u2"}, "of float32, not of uint16"),
        (npy_of(GRID), "a.npy", {"length": 6}, "Leave length= out"),
        (npy_of(GRID), "a.npy", {"max_record_size": 23}, "24 bytes.*max_record_size="),
        (bytes(8), "a.bin", {}, "give their dtype="),
        (bytes(7), "a.bin", {"dtype": "u2"}, "no whole number of uint16"),
        (
            np.array([20240520, 1, 4] + [0] * 255, "i4").tobytes(),
            "a",
            {"dtype": "u4"},
            "not uint32",
        ),
        (gzip.compress(bytes(8)), "a.bin.gz", {"dtype": "u1"}, "compressed with gzip"),
        (npz(), "a.npz", {}, "several arrays"),
    ],
    ids=range(12),
)
def test_the_error_names_the_cause(write, content, name, options, cause):
    path = write(content, name)
    with pytest.raises(FormatError, match=cause):
        list(ap.read_arrays(path, **options))
    rows, errors = read_skipping(ap.read_arrays, path, **options)
    assert (rows, len(errors)) == ([], 1)


@pytest.mark.filterwarnings("ignore")  # NumPy's, about headers that look very old.
def test_any_damage_to_the_header_is_a_format_error(write):
    data, rng, files = npy_of(GRID), random.Random(0), []
    for place in range(80):
        files.append(write(data[:place], f"cut{place}"))
        files.append(write(data[:place] + rng.randbytes(1) + data[place + 1 :], f"hit{place}"))
    kinds = set()
    list(ap.read_arrays(files, on_error=lambda error, _: kinds.add(type(error))))
    assert kinds == {FormatError}


@pytest.mark.parametrize("options", [{"dtype": "tokens"}, {"dtype": object}, {"length": 0}])
def test_bad_arguments_fail_when_built(options):
    with pytest.raises(PipelineError, match=next(iter(options))):
        ap.read_arrays("a.npy", **options)
