"""Generated tables of several layouts, in memory or as Parquet and CSV files.

Only text is ever null, because a batch has no way to hold a null among numbers.
"""

import numpy as np

from benchmarks.marks import row_marks


def _layout(**counts):
    """Each column's kind by its name: an id, and then so many columns of each kind."""
    kinds = {f"{kind}{i}": kind for kind, count in counts.items() for i in range(count)}
    return {"id": "id", **kinds}


LAYOUTS = {
    "clicks": _layout(count=13, ratio=13, code=13),
    "narrow": _layout(count=1, ratio=2),
    "wide": _layout(count=49, ratio=100, code=50),
    "mixed": _layout(count=2, ratio=2, price=1, flag=2, city=2, note=2),
}
# The Python type of each kind of column.
_TYPES = {
    "id": int, "count": int, "code": int, "ratio": float, "price": float, "flag": bool,
    "city": str, "note": str,
}  # fmt: skip


def types(layout):
    return {name: _TYPES[kind] for name, kind in LAYOUTS[layout].items()}


def table(layout, ids):
    """A dict of arrays, with a row for each id of a range."""
    rng, n = np.random.default_rng(ids[0]), len(ids)
    cities = np.array([f"city-{i}" for i in range(300)], object)
    make = {
        "id": lambda: np.arange(ids.start, ids.stop),
        "count": lambda: rng.geometric(0.02, n).astype(np.int32),
        "code": lambda: rng.integers(1_000_000, size=n),
        "ratio": lambda: (rng.integers(10_000, size=n) / 100).astype(np.float32),
        "price": lambda: rng.integers(100_000, size=n) / 100,
        "flag": lambda: rng.random(n) < 0.3,
        "city": lambda: rng.choice(cities, n),
        "note": lambda: np.array(
            [f"order {x}" if x % 5 else None for x in rng.integers(10**9, size=n).tolist()], object
        ),
    }
    return {name: make[kind]() for name, kind in LAYOUTS[layout].items()}


def write(layout, suffix, stem, ids):
    import pyarrow as pa
    import pyarrow.csv

    arrays = table(layout, ids)
    if suffix == "csv":
        unquoted = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        with stem.with_suffix(".csv").open("wb") as file:
            file.write(",".join(arrays).encode() + b"\n")
            pyarrow.csv.write_csv(pa.table(arrays), file, unquoted)
    else:
        _write_parquet(stem, arrays)
    return row_marks(arrays)


def write_ragged(stem, ids):
    """Each row has a list of 4 to 127 tokens."""
    import pyarrow as pa

    rng = np.random.default_rng(ids[0])
    offsets = np.append(0, rng.integers(4, 128, len(ids)).cumsum())
    tokens = pa.ListArray.from_arrays(offsets, rng.integers(1, 30_000, offsets[-1], np.int32))
    _write_parquet(stem, {"id": np.array(ids), "tokens": tokens})
    return ids


def write_embeddings(stem, ids):
    """Each row has a list of 128 floats."""
    import pyarrow as pa

    values = np.random.default_rng(ids[0]).random(128 * len(ids), np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(values, 128)
    _write_parquet(stem, {"id": np.array(ids), "vector": vectors})
    return ids


def _write_parquet(stem, arrays):
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table(arrays), stem.with_suffix(".parquet"))
