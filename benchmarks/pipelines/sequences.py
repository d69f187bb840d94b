"""Pipelines over sequences of unequal lengths: tokens and words."""

from functools import partial

import numpy as np

import asyncpipe as ap
from benchmarks import blocks, corpus, plain
from benchmarks.documents import EOS
from benchmarks.harness import in_any_order
from benchmarks.pipelines.comparison import beside

ROW = 1024
LONGEST = 96
BOUNDARIES = [16, 32, 64]

token_files = partial(corpus.files_of_size, "token-arrays")
ragged_files = partial(corpus.files_of_size, "ragged")


def document_ends(tokens):
    return np.flatnonzero(tokens == EOS) + 1


def memory_map(n):
    """Tokens on disk, and where each document starts and ends."""
    [path] = token_files(n, count=1)
    tokens = np.load(path, mmap_mode="r")
    return tokens, np.append(0, document_ends(tokens))


def plain_memmap(source):
    return blocks.packed_batches([np.asarray(source[0])], EOS, ROW, 8)


@beside(plain_memmap, memory_map, 8000)
def memmap_pack(source):
    tokens, offsets = source
    documents = ap.range(len(offsets) - 1).map(lambda i: tokens[offsets[i] : offsets[i + 1]])
    return documents.pack(ROW, drop_remainder=True).batch(8, drop_remainder=True).prefetch()


def split_documents(tokens):
    return np.split(tokens, document_ends(tokens)[:-1])


def plain_npy(paths):
    return blocks.packed_batches(map(np.load, paths), EOS, ROW, 8)


@beside(plain_npy, token_files, 8000)
def npy_pack(paths):
    documents = ap.from_iterable(paths).map(np.load).flat_map(split_documents)
    return documents.pack(ROW, drop_remainder=True).batch(8, drop_remainder=True)


def plain_padded(paths):
    for batch in blocks.batches(blocks.parquet_blocks(paths), 32):
        yield {"id": batch["id"], "tokens": plain.pad([x[:LONGEST] for x in batch["tokens"]])}


@beside(plain_padded, ragged_files, 12_000, needs="pyarrow")
def ragged_padded(paths):
    rows = ap.read_parquet(paths).map(lambda row: {**row, "tokens": row["tokens"][:LONGEST]})
    return rows.padded_batch(32).prefetch()


def plain_buckets(paths):
    rows = (x for block in blocks.parquet_blocks(paths) for x in block["tokens"])
    return plain.bucketed((x for x in rows if len(x) <= LONGEST), BOUNDARIES, 32)


@beside(plain_buckets, ragged_files, 12_000, agree=in_any_order, needs="pyarrow")
def ragged_buckets(paths):
    rows = ap.read_parquet(paths, columns=["tokens"]).map(lambda row: row["tokens"])
    return rows.filter(lambda x: len(x) <= LONGEST).bucket_by_length(len, BOUNDARIES, [32] * 4)


def plain_words(paths):
    def long_words():
        for path in paths:
            with open(path, encoding="utf-8") as file:
                yield from [word for word in file.read().lower().split() if len(word) > 2]

    return plain.batched(long_words(), 512)


@beside(plain_words, partial(corpus.files_of_size, "lines"), 8000)
def lines_to_words(paths):
    words = ap.read_lines(paths).map(str.lower).flat_map(str.split)
    return words.filter(lambda word: len(word) > 2).batch(512)
