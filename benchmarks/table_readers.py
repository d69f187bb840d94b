"""`read_arrow`, `read_arrays` and HDF5 or Zarr, each beside the library that reads the format.

    python -m benchmarks table_readers

The files are the corpus's Parquet files, saved again in each format on first use.
"""

import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

import asyncpipe as ap
from benchmarks import blocks, corpus
from benchmarks.harness import Row, shuffled
from benchmarks.marks import in_batches_of, row_marks
from benchmarks.targets import times_best

SHUFFLE = 100_000
BATCH = 256
TOKENS_A_ROW = 256


def saved_as(suffix, save, part, n):
    """The paths of the files that hold the first n items of a part, as `save(table, path)` does."""
    import pyarrow.parquet

    folder, sources = corpus.ROOT / f"{part}-as-{suffix}", corpus.files(part, n)
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{Path(source).stem}.{suffix}" for source in sources]
    for source, path in zip(sources, paths, strict=True):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                save(
                    pyarrow.parquet.read_table(source), str(unfinished := Path(scratch, path.name))
                )
                unfinished.rename(path)
    return list(map(str, paths))


def row_of(name, about, part, files, **options):
    per_file = corpus.per_file(part)
    options.setdefault("expected", partial(corpus.marks, part))
    return Row(
        name,
        about,
        files * per_file,
        step=per_file,
        data=[part],
        targets=[times_best(1)],
        **options,
    )


def save_stream(table, path):
    """As Hugging Face does."""
    import pyarrow as pa

    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 1000)


def save_feather(table, path):
    from pyarrow import feather

    feather.write_feather(table, path)


streams = partial(saved_as, "arrow", save_stream, "parquet")
arrow = row_of(
    "arrow", "Arrow streams as dicts", "parquet", 32, marks=lambda row: [corpus.record_mark(row)]
)
arrow.ours(lambda n: ap.read_arrow(streams(n)))


@arrow.peer("pyarrow", best=True)
def dicts_with_pyarrow(n):
    import pyarrow as pa

    def rows(path):
        with pa.memory_map(path) as file:
            yield from (batch.to_pylist() for batch in pa.ipc.open_stream(file))

    paths = streams(n)
    return lambda: chain.from_iterable(chain.from_iterable(map(rows, paths)))


@arrow.aside("pyarrow, checked and with async for")
def dicts_like_ours(n):
    """It too survives a damaged file or one that is cut short, and is iterated on a loop."""
    import pyarrow as pa

    async def rows(paths):
        for path in paths:
            with pa.OSFile(path) as file:
                for batch in pa.ipc.open_stream(file):
                    batch.validate(full=True)
                    for row in batch.to_pylist():
                        yield row

    return partial(rows, streams(n))


feathers = partial(saved_as, "feather", save_feather, "clicks-parquet")
feather = row_of(
    "feather",
    "Feather of 40 columns, shuffled, batch(4096)",
    "clicks-parquet",
    16,
    marks=in_batches_of(4096),
    agree=shuffled,
)
feather.ours(lambda n: ap.read_arrow(feathers(n), index=True).shuffle(seed=0).batch(4096))


@feather.aside("asyncpipe, no index")
def through_a_buffer(n):
    return ap.read_arrow(feathers(n)).shuffle(SHUFFLE, seed=0).batch(4096)


def feather_blocks(paths):
    from pyarrow.feather import read_table

    return blocks.read_ahead(blocks.from_arrow(read_table(path)) for path in paths)


@feather.peer("pyarrow and NumPy", best=True)
def clicks_with_pyarrow(n):
    """It mixes a fifth as many rows as the index does, and its batches are views of them."""
    paths = feathers(n)
    return lambda: blocks.shuffled_batches(feather_blocks(paths), 4096, SHUFFLE)


@feather.aside("pyarrow and NumPy, the same window and batches")
def like_for_like(n):
    paths = feathers(n)
    return lambda: blocks.like_indexed(feather_blocks(paths), 4096)


def vectors_of(table):
    return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def tokens_of(table):
    return np.tile((vectors_of(table) * 50_000).astype(np.uint16), TOKENS_A_ROW // 128)


def marks_of(make, n):
    import pyarrow.parquet

    tables = map(pyarrow.parquet.read_table, corpus.files("embeddings", n))
    return np.concatenate([row_marks(make(table)) for table in tables])


def array_row(name, about, files, make=vectors_of, **options):
    expected, marks = partial(marks_of, make), in_batches_of(BATCH)
    return row_of(name, about, "embeddings", files, expected=expected, marks=marks, **options)


def in_batches(arrays):
    """Copies, since a batch must be writable and must not keep its file in memory."""
    return (np.array(each[at : at + BATCH]) for each in arrays for at in range(0, len(each), BATCH))


npys = partial(saved_as, "npy", lambda table, path: np.save(path, vectors_of(table)), "embeddings")
npy = array_row("npy", f".npy rows of 128 floats, batch({BATCH})", 64)
npy.ours(lambda n: ap.read_arrays(npys(n)).batch(BATCH))


@npy.peer("np.load", best=True)
def loaded(n):
    paths = npys(n)
    return lambda: in_batches(map(np.load, paths))


@npy.aside("np.load, mapped")
def mapped(n):
    paths = npys(n)
    return lambda: in_batches(np.load(path, mmap_mode="r") for path in paths)


raws = partial(saved_as, "bin", lambda table, path: tokens_of(table).tofile(path), "embeddings")
tokens = array_row(
    "tokenfile",
    f"raw tokens, shuffled over all files, batch({BATCH})",
    8,
    tokens_of,
    agree=shuffled,
)


@tokens.ours
def indexed(n):
    rows = ap.read_arrays(raws(n), dtype=np.uint16, length=TOKENS_A_ROW, index=True)
    return rows.shuffle(seed=0).batch(BATCH)


@tokens.peer("np.memmap", best=True)
def with_memmap(n):
    def batches(paths):
        files = [np.asarray(np.memmap(p, np.uint16, "r")).reshape(-1, TOKENS_A_ROW) for p in paths]
        for order in np.random.default_rng(0).permutation(n).reshape(-1, BATCH):
            yield np.stack([files[i // tokens.step][i % tokens.step] for i in order.tolist()])

    return partial(batches, raws(n))


def save_hdf5(table, path):
    import h5py

    with h5py.File(path, "w") as file:
        file["x"] = np.tile(vectors_of(table), (_COPIES, 1))


def save_zarr(table, path):
    import zarr

    vectors = np.tile(vectors_of(table), (_COPIES, 1))
    zarr.open(path, mode="w", shape=vectors.shape, chunks=(2048, 128), dtype="f4")[:] = vectors


_COPIES = 8  # So that the array is too large to be held whole.


def stored_row(name, about, suffix, save, **options):
    """Over one array, and a function that gives its path."""
    per_file = corpus.per_file("embeddings")
    row = Row(
        name,
        about,
        _COPIES * per_file,
        step=per_file,
        data=["embeddings"],
        expected=lambda n: np.tile(marks_of(vectors_of, per_file), n // per_file),
        marks=in_batches_of(BATCH),
        targets=[times_best(1)],
        **options,
    )
    return row, lambda: saved_as(suffix, save, "embeddings", per_file)[0]


hdf5, hdf5_path = stored_row(
    "hdf5", f"an HDF5 data set, shuffle(), batch({BATCH})", "h5", save_hdf5, agree=shuffled
)


def data_set():
    import h5py

    return h5py.File(hdf5_path())["x"]


@hdf5.ours(needs="h5py")
def from_hdf5(n):
    return ap.from_arrays(data_set()).take(n).shuffle(seed=0).batch(BATCH)


@hdf5.peer("h5py", needs="h5py", best=True)
def with_h5py(n):
    def batches(rows):
        orders = np.random.default_rng(0).permutation(n).reshape(-1, BATCH)
        return (rows[np.sort(order)] for order in orders)

    return partial(batches, data_set())


chunked, zarr_path = stored_row("zarr", f"a Zarr array, batch({BATCH})", "zarr", save_zarr)


def zarr_array():
    import zarr

    return zarr.open(zarr_path(), mode="r")


chunked.ours(lambda n: ap.from_arrays(zarr_array()).take(n).batch(BATCH), needs="zarr")


@chunked.peer("zarr, a chunk at a time", needs="zarr", best=True)
def with_zarr(n):
    array = zarr_array()
    return lambda: in_batches(array[at : at + 2048] for at in range(0, n, 2048))
