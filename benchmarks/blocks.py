"""What an expert writes for speed: stages in NumPy that work on many rows at once.

A block is a dict of equally long arrays.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np


def from_arrow(table):
    """The block of an Arrow table or record batch."""
    columns = zip(table.column_names, table.columns, strict=True)
    return {name: column.to_numpy(zero_copy_only=False) for name, column in columns}


def parquet_blocks(paths, convert=from_arrow):
    import pyarrow.parquet

    for path in paths:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield convert(file.read())


def csv_blocks(paths, types):
    import pyarrow.csv

    names = {int: "int64", float: "float64", bool: "bool", str: "string"}
    typed = pyarrow.csv.ConvertOptions(column_types={key: names[t] for key, t in types.items()})
    return (from_arrow(pyarrow.csv.read_csv(path, convert_options=typed)) for path in paths)


def read_ahead(blocks):
    """Makes the next block on a thread while this one is used: Arrow and NumPy free the GIL."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = thread.submit(next, blocks, None)
            yield block


def length(block):
    return len(next(iter(block.values())))


def rows(block, which):
    return {name: column[which] for name, column in block.items()}


def joined(blocks):
    if len(blocks) == 1:
        return blocks[0]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def regrouped(blocks, size, least=1):
    """The same rows in blocks of at least `least`, cut at multiples of `size`, but for the last."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += length(block)
        if count >= max(size, least):
            whole, cut = joined(held), count - count % size
            yield rows(whole, slice(cut))
            count -= cut
            held = [rows(whole, slice(cut, None))] if count else []
    if count:
        yield joined(held)


def _cut(block, size):
    whole = length(block) // size * size
    # Iterating over an array makes its slices faster than indexing does.
    stacks = [column[:whole].reshape(-1, size, *column.shape[1:]) for column in block.values()]
    for columns in zip(*stacks, strict=True):
        yield dict(zip(block, columns, strict=True))
    if whole < length(block):
        yield rows(block, slice(whole, None))


def batches(blocks, size):
    for block in regrouped(blocks, size):
        yield from _cut(block, size)


def shuffled_batches(blocks, size, window):
    """Permutes `window` rows or more at a time, which is quicker than a buffer but mixes less."""
    rng = np.random.default_rng(0)
    for block in regrouped(blocks, size, window):
        order = rng.permutation(length(block))
        yield from _cut({name: column.take(order, axis=0) for name, column in block.items()}, size)


def as_collated(batches):
    """What a collate makes of rows as dicts: 64-bit numbers, in arrays that share no memory."""
    wide = {"i": np.int64, "u": np.int64, "f": np.float64}
    for batch in batches:
        yield {name: x.astype(wide.get(x.dtype.kind, x.dtype)) for name, x in batch.items()}


def indexed_window(block):
    """As many rows like these as `shuffle()` mixes at a time over an index."""
    return (128 << 20) // sum(column[:1].nbytes for column in block.values())


def like_indexed(blocks, size):
    """The work of `shuffle().batch(size)` over an index, except that files are taken in order."""
    first = next(blocks)
    return as_collated(shuffled_batches(chain([first], blocks), size, indexed_window(first)))


def packed_batches(token_arrays, eos, row, size):
    """Whole batches like those of `pack`, from arrays in which `eos` ends each document."""
    places = np.arange(row, dtype=np.int32)
    for block in batches(({"tokens": tokens} for tokens in token_arrays), row * size):
        if length(block) == row * size:
            tokens = block["tokens"].reshape(size, row).astype(np.int64, copy=False)
            starts = np.ones(tokens.shape, bool)
            starts[:, 1:] = tokens[:, :-1] == eos
            yield {
                "tokens": tokens,
                "segment_ids": starts.cumsum(axis=1, dtype=np.int32),
                "positions": places - np.maximum.accumulate(places * starts, axis=1),
            }
